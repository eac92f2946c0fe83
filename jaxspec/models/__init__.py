"""Language models behind the model protocol. Importing this package loads no Flax."""
