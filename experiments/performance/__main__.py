"""Measures Jitney against its peers, and rewrites the tables and the plot of docs/performance.md.

    python experiments/performance MODELS

Every GGUF file in the folder MODELS is measured, and smollm2-360m-q8_0.gguf must be among them.
Nothing else should be running.
"""

import argparse
import re
from functools import partial
from pathlib import Path

import footprint
import itself
import jax
import peers

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"
PARTS = {
    "llama.cpp": partial(peers.llama_cpp, plot=PAGE.with_suffix(".png")),
    "perplexity": peers.perplexity,
    "costs": itself.costs,
    "instruction-sets": itself.older_processors,
    "footprint": footprint.start_and_memory,
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("models", type=Path)
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
arguments = parser.parse_args()

# Jitney is measured as a guest, in a program whose JAX has already started with its usual threads.
jax.numpy.ones((512, 512)).sum().block_until_ready()
for part in arguments.only:
    tables = PARTS[part](arguments.models, arguments.rounds)
    print(tables, flush=True)
    block = rf"(?s)(?<=<!-- {re.escape(part)} -->\n).*?(?=<!-- end -->)"
    PAGE.write_text(re.sub(block, f"{tables}\n", PAGE.read_text(encoding="utf-8"), count=1), encoding="utf-8")
