"""The architectures that `load_model` reads, by `model_type`."""

from jaxspec.checkpoints.architectures import dense, experts, gemma, hybrid

ARCHITECTURES = dense.RECORDS | gemma.RECORDS | experts.RECORDS | hybrid.RECORDS

MULTIMODAL = {kind: f"{kind}_text" for kind in ("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe")}
"""The kinds of checkpoint that hold a text model beside others, and that model's kind."""
