"""From prompts to finished sequences: the round, and the loops over it."""
