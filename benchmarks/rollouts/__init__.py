"""The jobs that RL runs, on jaxspec and on vLLM."""
