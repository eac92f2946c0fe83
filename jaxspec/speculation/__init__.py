"""The pure steps of speculation, which verify drafts and append them; and tools for trees."""
