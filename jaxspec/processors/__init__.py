"""Changes to the logits, or to the parameters, that depend on a row's history."""
