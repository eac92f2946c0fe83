"""The attention kernel. Start at `kernel`; `walk` has the order that fixes its bits."""
