"""Builds a `Constraint`'s automaton on the host.

A schema or a pattern becomes a `Regex`, then an automaton over characters, then one over bytes, and
last one over tokens.
"""
