"""The types and protocols that every other part shares."""
