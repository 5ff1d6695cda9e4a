"""Against llama.cpp on its own files, and against transformers on perplexity."""

from functools import partial
from pathlib import Path

import ceilings
import numpy as np
from contenders import DEPTH, LlamaCpp, Ours
from timing import Comparison, alternate, compared, files_in, prompt, rate, ratio_table, table

import jitney
from jitney.model.files.locate import locate


def llama_cpp(folder: Path, rounds: int, plot: Path) -> str:
    found, shares = [], []
    for path in files_in(folder):
        name, model = path.stem, jitney.load(path)
        ours, theirs = Ours(model), LlamaCpp(model.path)
        *decode, memory = alternate(4 * rounds, ours.decode, theirs.decode, ceilings.memory_rate).T
        found.append(compared(name, "decode", *decode))
        arithmetic = ceilings.arithmetic_of(model, "fast")
        *prefill, peak = alternate(
            rounds, ours.prefill, theirs.prefill, partial(ceilings.arithmetic_rate, arithmetic)
        ).T
        found.append(compared(name, "512-token prefill", *prefill))
        if name == "smollm2-360m-q8_0":
            deep = alternate(rounds, partial(ours.decode, DEPTH), partial(theirs.decode, DEPTH))
            found.append(compared(name, "decode after 2,048 tokens", *deep.T))
        moved = decode[0] * ceilings.bytes_per_step(model)
        multiplied = prefill[0] * ceilings.products_per_token(model, scoring=False)
        shares.append((name, _share(moved, memory), f"{_share(multiplied, peak)}, {arithmetic}"))
        print(*shares[-1], flush=True)
        del model, ours, theirs
    _plot([each for each in found if "after" not in each.measure], plot)
    header = ("Model", "Decode against a plain read, GB/s", "Prefill against the peak, G multiply-adds/s")
    return ratio_table(found, "Jitney, tokens/s", "llama.cpp, tokens/s") + "\n\n" + table(header, shares)


def perplexity(folder: Path, rounds: int) -> str:
    import torch
    from transformers import AutoModelForCausalLM

    path, ids, found, shares = locate("smollm2-360m"), prompt(512), [], []
    model = jitney.load(path)
    products = ceilings.products_per_token(model, scoring=True)

    def scoring(session: jitney.Session) -> float:
        return rate(len(ids), lambda: session.score(ids))

    def warm(model: jitney.Model, precision: str) -> partial[float]:
        session = jitney.Session(model, precision=precision, device="cpu")
        session.score(ids)
        return partial(scoring, session)

    @torch.inference_mode()
    def loss(peer: torch.nn.Module, length: int = len(ids)) -> float:
        window = torch.tensor([ids[:length]])
        return rate(length, lambda: peer(window, labels=window).loss.item())

    # Without the processor's bfloat16 instruction, `fast` multiplies in float32 too.
    for arithmetic, precision in {ceilings.arithmetic_of(model, each): each for each in ("fast", "exact")}.items():
        peer = AutoModelForCausalLM.from_pretrained(path, dtype=arithmetic)
        loss(peer, 16)
        ceiling = partial(ceilings.arithmetic_rate, arithmetic)
        *rates, peak = alternate(2 * rounds, warm(model, precision), partial(loss, peer), ceiling).T
        found.append(compared("smollm2-360m", f"`{precision}` against transformers {arithmetic}", *rates))
        shares.append((f"`{precision}`, {arithmetic}", *(_share(speeds * products, peak) for speeds in rates)))
    quantized = folder / "smollm2-360m-q8_0.gguf"
    rates = alternate(rounds, warm(jitney.load(quantized), "exact"), LlamaCpp(quantized).prefill)
    found.append(compared(quantized.stem, "`exact` against llama.cpp's prefill", *rates.T))
    header = ("G multiply-adds/s against the peak", "Jitney", "transformers")
    return ratio_table(found, "Jitney, tokens/s", "Peer, tokens/s") + "\n\n" + table(header, shares)


def _share(reached: np.ndarray, ceiling: np.ndarray) -> str:
    return f"{np.median(reached) / 1e9:.1f} of {np.median(ceiling) / 1e9:.1f} ({np.median(reached / ceiling):.0%})"


def _plot(found: list[Comparison], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes, names = figure.subplots(), list(dict.fromkeys(c.subject for c in found))
    for place, measure in enumerate(dict.fromkeys(c.measure for c in found)):
        ratios = [c.ratio for c in found if c.measure == measure]
        axes.bar_label(axes.bar(np.arange(len(names)) + (place - 0.5) * 0.37, ratios, 0.35, label=measure), fmt="%.2f")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xticks=range(len(names)), xticklabels=names, ylabel="Jitney's speed / llama.cpp's")
    axes.margins(y=0.1)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)
