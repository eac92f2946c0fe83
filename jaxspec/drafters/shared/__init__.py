"""The parts that drafters are built from."""
