"""The architectures, one file each. What they share is in `common` and in `jitney.model.layers`."""

from jitney.model.architectures import (
    deepseek2,
    gemma2,
    gemma3,
    gemma4,
    gpt2,
    gpt_oss,
    gptneox,
    granite,
    lfm2,
    llama,
    mistral3,
    olmo2,
    phi3,
    qwen2,
    qwen3,
    qwen3moe,
    qwen35,
    qwen35moe,
    smollm3,
)

_MODULES = (
    *(llama, qwen2, qwen3, qwen3moe, qwen35, gemma3, phi3, gpt2),
    *(olmo2, smollm3, granite, gptneox, gemma2, mistral3, qwen35moe, gpt_oss, gemma4, deepseek2, lfm2),
)
ARCHITECTURES = {module.ARCHITECTURE.name: module.ARCHITECTURE for module in _MODULES}
