"""Writes data/peft.json: what transformers with PEFT gives for the adapters of `support.adapters`.

PYTHONPATH=tests JITNEY_TEST_DATA=... python tests/model/adapters/make_references.py
"""

import json

import peft
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from support.adapters import REFERENCES, TOKENS, factor, settings_for
from support.data import TINY_MODELS, tiny_folder


def reference(name):
    base = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_folder(name) / "hf", dtype=torch.float32, attn_implementation="eager", use_kernels=False
    )
    targets = [key for key, module in base.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)]
    # The first layer lacks one, and only two models change their head, of which one is tied.
    targets = [key for key in targets[1:] if key not in ("lm_head", "embed_out") or name in ("llama", "qwen2")]
    model, modules = peft.get_peft_model(base, peft.LoraConfig(target_modules=targets, **settings_for(name))).eval(), {}
    for key, module in model.named_modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            a, b = module.lora_A.default.weight, module.lora_B.default.weight
            modules[key.removeprefix("base_model.model.")] = [*b.shape, a.shape[1]]
            for letter, weight in (("A", a), ("B", b)):
                weight.data = torch.from_numpy(factor(f"{key}.lora_{letter}.weight", weight.shape))
    ids = torch.tensor(TOKENS)
    logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    logprobs.sum().backward()
    gradients = [
        weight.grad for key, weight in model.named_parameters() if ".lora_B." in key and weight.grad is not None
    ]
    norm = torch.cat([gradient.ravel() for gradient in gradients]).norm().item()
    return {"modules": modules, "logprobs": [round(x, 6) for x in logprobs.tolist()], "lora_b_gradient_norm": norm}


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}:{json.dumps(reference(name), separators=(',', ':'))}" for name in TINY_MODELS]
    REFERENCES.write_text("{" + ",\n".join(lines) + "}\n")
