"""The operations of a model's layers: products, norms and attention."""
