"""The optimizer that all training uses."""

from functools import partial

import jax
import optax


def clipped_adamw(
    rate: optax.ScalarOrSchedule, weight_decay: float
) -> optax.GradientTransformation:
    """AdamW on clipped gradients. Only matrices decay."""
    matrices = partial(jax.tree.map, lambda weight: weight.ndim == 2)
    adamw = optax.adamw(rate, b2=0.95, weight_decay=weight_decay, mask=matrices)
    return optax.chain(optax.clip_by_global_norm(1.0), adamw)
