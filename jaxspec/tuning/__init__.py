"""Chooses a drafter and a draft length by measuring them."""
