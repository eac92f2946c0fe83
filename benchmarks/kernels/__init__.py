"""Times the steps against FlashInfer, plain XLA and one read of the logits."""
