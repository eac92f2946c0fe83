"""Training and distillation with Optax."""
