"""Compares `--word-logprobs` with the `wordsprobability` package, on a Hugging Face folder of GPT-2.

    python experiments/word_surprisal.py FOLDER [--save tests/host/scoring/words.json]

It needs torch, transformers, pandas and wordsprobability.
"""

import argparse
import json
import math
from pathlib import Path

import pandas
from wordsprobability.main import agg_surprisal_per_word
from wordsprobability.models.bow_lm import GPT2BaseModel

import jitney

TEXTS = [
    "The horse raced past the barn fell.",
    "While he ate, the café closed; nobody (not even Zoë) minded.",
    '"Why?" she asked -- twice, in 1912.',
    "unbelievably",
    "After the doctor left the room turned very dark",
]


def reference(folder: str) -> list[list[list]]:
    """Each text's words, with their surprisals in bits, corrected and raw."""
    model = type("Local", (GPT2BaseModel,), {"model_name": folder})()
    model.model.float()
    found = []
    for text in TEXTS:
        tokens = pandas.DataFrame(model.get_predictions(text)[0]).assign(text_id=0)
        nats = agg_surprisal_per_word(tokens, "gpt2-small", True)[["surprisal", "surprisal_buggy"]].to_numpy(float)
        found.append([[word, *bits] for word, bits in zip(text.split(), (nats / math.log(2)).tolist(), strict=True)])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--save", type=Path, help="the reference's values, for the tests")
    given = parser.parse_args()
    rows = jitney.score(jitney.load(given.folder), TEXTS, word_logprobs=True)
    ours = [[word["surprisal"] for word in row["words"]] for row in rows]
    theirs = reference(given.folder)
    gaps = [abs(a - b[1]) for pair in zip(ours, theirs, strict=True) for a, b in zip(*pair, strict=True)]
    print(f"{len(gaps)} words agree within {max(gaps):.1e} bits")
    if given.save:
        given.save.write_text(json.dumps(theirs) + "\n")


if __name__ == "__main__":
    main()
