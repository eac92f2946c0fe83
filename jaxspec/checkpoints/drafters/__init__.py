"""Reads and writes the networks of EAGLE-3, MTP, DFlash and DSpark."""
