"""A mixture of experts: the choice, the products of each expert with its rows, and their sum."""
