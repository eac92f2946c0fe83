"""The architectures that `load_model` reads, by `model_type`."""

from jaxspec.checkpoints.architectures import dense, experts, gemma, hybrid

ARCHITECTURES = (
    dense.BY_MODEL_TYPE | gemma.BY_MODEL_TYPE | experts.BY_MODEL_TYPE | hybrid.BY_MODEL_TYPE
)

MULTIMODAL = {
    kind: f"{kind}_text"
    for kind in ("gemma3", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe")
}
"""The `model_type` of each multimodal checkpoint, and that of the text model inside it."""
