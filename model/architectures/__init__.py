"""The architectures, one file each. What they share is in `common` and in `jitney.model.layers`."""

from jitney.model.architectures import (
    gemma3,
    gpt2,
    granite,
    llama,
    olmo2,
    phi3,
    qwen2,
    qwen3,
    qwen3moe,
    qwen35,
    smollm3,
)

_MODULES = (*(llama, qwen2, qwen3, qwen3moe, qwen35, gemma3, phi3, gpt2), *(olmo2, smollm3, granite))
ARCHITECTURES = {module.ARCHITECTURE.name: module.ARCHITECTURE for module in _MODULES}
