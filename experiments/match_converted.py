"""Converts Hugging Face folders, and has llama.cpp read the files back: its perplexity beside Jitney's from the folder.

    python experiments/match_converted.py wiki.test.raw tiny-models/*/hf

Where a folder has a `model.gguf` from llama.cpp's own converter beside it, llama.cpp's perplexity of that is shown too.
`llama-perplexity` must be on the PATH. It approximates GELU and gpt-oss's YaRN, so those models differ a little.
"""

import sys
import tempfile
from pathlib import Path

from match_llama_cpp import theirs

import jitney
from jitney.convert import convert

WINDOW = 48


def main(text: str, *folders: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        start = Path(scratch, "start.txt")
        start.write_text(Path(text).read_text("utf-8")[:4000], "utf-8")
        for folder in map(Path, folders):
            converted = convert(folder, Path(scratch, "model.gguf"), "f32").path
            own = jitney.perplexity(jitney.load(folder), start, protocol="llama.cpp", context=WINDOW, windows=2)
            files = [path for path in (converted, folder.with_name("model.gguf")) if path.exists()]
            read, *usual = (theirs(str(path), str(start), WINDOW) for path in files)
            gap = read / own.perplexity - 1
            print(f"{folder}: {own.perplexity:.4f}, llama.cpp {read:.4f}, off by {gap:+.1e}", *usual, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
