"""Compares a result with its rerun: what differs, by how much, and the likely reason."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jitney import receipts
from jitney.evaluation.saved import Saved, as_json, receipt_of
from jitney.receipts import Difference, JsonObject

# Where things were and how they were read may change, as long as what was read does not.
_INCIDENTAL = ("format", "path", "source", "revision")
_NOT_FIGURES = ("receipt", "timings", "route", "name", "output", "resumed", "alias")
# The figures that a difference is measured on. Others follow from these, or jump with a single token.
_MEASURED = re.compile(r"(^|\.)(perplexity|bits_per_byte|nll|logprob|kl_mean|log_ratio)$|^results\.(?!.*_stderr)")
_ROUNDING = 1e-4  # far above what another order of float32 sums does to a total
_RECOMPUTED = 1e-9  # of a figure that follows from the same scores
_INPUTS = {
    r"\badapter\.": "the adapter is not the recorded one",
    "weights|architecture": "the model's weights are not the recorded ones",
    r"^(text|input)\.": "the text is not the recorded one",
    r"^(protocol|settings|shard)\.": "the settings are not the recorded ones",
    "tokenizer": "the tokenizer is not the recorded one",
    r"^scored\.": "other tokens were scored",
}
_ENVIRONMENTS = {
    "long_rope": "the context selects other rotary factors",
    "precision": "the precision is {found}, not {recorded}",
    "backend": "the {found} back end sums in another order than {recorded}",
    "device|hardware": "{found} rounds otherwise than {recorded}",
    "instruction_set": "the {found} kernels round otherwise than {recorded}; JITNEY_ISA={recorded} selects those",
    "batch_size": "on this back end another batch size sums in another order",
    r"versions\.\w+": "{name} is {found}, not {recorded}",
}


@dataclass(frozen=True)
class Reproduction:
    """What `jitney.reproduce` returns."""

    identical: bool  # nothing differs: not the numbers, nor what they came from, nor where they were computed
    same_numbers: bool  # bit for bit, whatever else differs
    differences: list[Difference]
    result: Any  # the new one, with its own receipt
    relative_difference: float | None = None  # the largest among the main figures; None if the result records none
    within_tolerance: bool = False  # the inputs are the same, and the figures no further apart than the tolerance
    cause: str | None = None  # the likeliest, if anything differs
    notices: tuple[str, ...] = ()


def judge(saved: Saved, again: Any, tolerance: float | None) -> Reproduction:
    fresh, is_old = as_json(again), saved.receipt["format"] < receipts.FORMAT
    receipt = receipt_of(fresh)
    found = receipts.differences(saved.receipt, receipt, _INCIDENTAL)
    if is_old:  # what a later format added is no difference
        recorded = dict(receipts.flattened(saved.receipt, _INCIDENTAL))
        found = [difference for difference in found if difference.name in recorded]
    # NumPy takes the divergence from the logits in float64, with an `exp` whose last bit depends on the processor.
    found = [d for d in found if not (d.name.endswith("kl_mean") and _gap(d.recorded, d.found) < 1e-14)]
    same_numbers = not any(_within(difference, "numbers") for difference in found)
    stated, now = _figures(saved.result, saved.receipt), _figures(fresh, receipt)
    gaps = {
        name: _gap(stated[name], now[name]) for name in stated if name in now and None not in (stated[name], now[name])
    }
    notices = []
    if saved.has_narrow_intervals and any("interval" in name for name in gaps):
        gaps = {name: gap for name, gap in gaps.items() if "interval" not in name}
        notices.append("the saved 95% interval may be too narrow, being from few windows; the new result corrects it")
    unrecorded = "numbers" not in saved.receipt and saved.kind == "eval"
    changed = [Difference(name, stated[name], now[name]) for name, gap in gaps.items() if gap > _RECOMPUTED]
    if unrecorded:  # then the figures are all there is to compare
        same_numbers = not changed
    if same_numbers or unrecorded:
        found += changed
    size = max((gap for name, gap in gaps.items() if _MEASURED.search(name)), default=0.0 if same_numbers else None)
    edited = same_numbers and bool(changed)
    other_inputs = [d for d in found if d not in changed and not _within(d, "numbers", "environment", "environments")]
    within = tolerance is not None and size is not None and size <= tolerance and not (other_inputs or edited)
    cause = _cause(found, other_inputs, edited, size) if found else None
    return Reproduction(not found, same_numbers, found, again, size, within, cause, tuple(notices))


def _figures(result: JsonObject, receipt: JsonObject) -> JsonObject:
    """Those that the result states, and the totals in its receipt."""
    stated = {} if result is receipt else {"results": result.get("results")} if receipt["kind"] == "eval" else result
    totals = {name: value for name, value in receipts.flattened(receipt, ()) if "numbers." in name}
    measured = {f"receipt.{name}": value for name, value in totals.items() if _MEASURED.search(name)}
    return dict(receipts.flattened(stated, _NOT_FIGURES)) | measured


def _gap(recorded: Any, found: Any) -> float:
    """Relative, but absolute below 1, where a divergence or a log ratio may be all rounding."""
    if recorded == found or repr(recorded) == repr(found):  # NaN too
        return 0.0
    if isinstance(recorded, list) and isinstance(found, list) and len(recorded) == len(found):
        return max(map(_gap, recorded, found))
    if not all(isinstance(value, int | float) and math.isfinite(value) for value in (recorded, found)):
        return math.inf
    return abs(found - recorded) / max(abs(recorded), abs(found), 1)


def _within(difference: Difference, *parts: str) -> bool:
    return any(part in parts for part in difference.name.split("."))


def _cause(found: Sequence[Difference], inputs: Sequence[Difference], edited: bool, size: float | None) -> str:
    for pattern, cause in _INPUTS.items():
        if any(re.search(pattern, difference.name) for difference in inputs):
            return cause
    if edited:
        return "a figure was edited: it does not follow from the scores, which are the same"
    for pattern, cause in _ENVIRONMENTS.items():
        for difference in found:
            if re.search(rf"environment\.({pattern})$", difference.name):
                if not any(_within(other, "numbers") or _MEASURED.search(other.name) for other in found):
                    return "it ran in another environment, which changed no score"
                explains = (size or 0) <= _ROUNDING or difference.name.endswith(("precision", "long_rope"))
                named = cause.format(**vars(difference) | {"name": difference.name.rpartition(".")[2]})
                return named if explains else f"{named}, but rounding in `exact` seldom makes a difference this large"
    return "nothing that the receipt records explains it: the result was edited, or Jitney's code has changed"
