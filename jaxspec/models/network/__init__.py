"""The transformer, its config and its layers."""
