"""Compiles a JSON schema: its `document` and `keywords` give `cases`, which become `values`."""
