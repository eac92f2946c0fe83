"""Builds a `Constraint`'s automaton on the host, and runs it on the device.

A pattern becomes a `Regex`, then a finite automaton over characters, then one over bytes. A schema
becomes a `Pushdown` over bytes, which has a stack. Last, either becomes a `TokenAutomaton`.
"""
