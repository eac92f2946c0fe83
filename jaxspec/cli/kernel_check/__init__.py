"""What `jaxspec check` runs: each kernel against its XLA implementation."""
