"""What the model's kernels are made of: rows in registers, panels in shared memory, and products.

As in `simt`, each is inline PTX on a GPU and plain `jax.numpy` under the interpreter.
"""
