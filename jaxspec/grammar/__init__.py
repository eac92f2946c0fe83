"""Builds a `Constraint`'s automaton on the host: from a schema, to a regex, to bytes, to tokens."""
