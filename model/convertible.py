"""Whether llama.cpp would run a model, given as a GGUF file, as Jitney does."""

from jitney.model.architectures import ARCHITECTURES
from jitney.model.architectures.common.gguf_rope import OWN, rope_tensors
from jitney.model.conventions import source_of
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Checkpoint
from jitney.model.metadata import Metadata
from jitney.model.plan import LoadPlan, plan_of

_YARN_DEFAULTS = {"rope.scaling.yarn_beta_fast": 32, "rope.scaling.yarn_beta_slow": 1}


def convertible(checkpoint: Checkpoint) -> tuple[str, ...]:
    """Refuses a model that llama.cpp, given it as a GGUF file, would not run as Jitney does. Returns the notices."""
    plan = plan_of(checkpoint)
    if differences := _lost_on_llama_cpp(checkpoint, plan):
        lost = ", ".join(differences)
        raise JitneyError(f"{source_of(checkpoint)} cannot be converted faithfully: llama.cpp would not apply {lost}")
    differs = ARCHITECTURES[plan.config.architecture].llama_cpp_differs
    return (*plan.notices, differs) if differs else plan.notices


def _lost_on_llama_cpp(checkpoint: Checkpoint, plan: LoadPlan) -> list[str]:
    config, prefix = plan.config, f"{plan.config.architecture}."
    file = Metadata(checkpoint.metadata, "", prefix)
    used = [key for key in file.unread() if key.startswith((OWN, "rope.scaling.yarn_"))]
    used += [entry.name for entry in plan.entries if entry.optional] + list(rope_tensors(config))
    used += ["attention.sliding_window"] * any(pool.window for pool in config.state_spec.pools)
    used += ["final_logit_softcapping"] * bool(config.logit_cap)
    if isinstance(file.raw("attention.sliding_window_pattern"), list):
        used.append("attention.sliding_window_pattern")
    reads = ARCHITECTURES[config.architecture].llama_cpp_reads
    return [
        name for name in dict.fromkeys(used) if name not in reads and file.raw(name) != _YARN_DEFAULTS.get(name, "")
    ]
