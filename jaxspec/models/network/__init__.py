"""The transformer, its cache and draft heads."""
