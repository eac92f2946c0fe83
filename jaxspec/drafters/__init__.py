"""Ways to guess the next few tokens, one a file."""
