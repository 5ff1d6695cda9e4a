"""Measures `jitney serve`, which it starts on a free port of 127.0.0.1.

    python experiments/server.py throughput MODEL.gguf
    python experiments/server.py huge MODEL.gguf
    python experiments/server.py lm-eval MODEL --tokenizer FOLDER --text wiki.test.raw

`throughput` sends eight seeded chats one by one and then together, and compares the texts and the tokens per second.
`huge` sends six prompts of 4 MB at once, and reports the server's memory and how long a small request takes meanwhile.
`lm-eval` runs one set of tasks through the harness's `local-completions` and the model of `jitney eval`, and
compares every request's result. It needs `lm-eval[api]` and transformers. Other flags go to `jitney serve`.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import openai
import psutil

JITNEY = str(Path(sys.executable).with_name("jitney"))
TOPICS = ("rivers", "glaciers", "bread", "chess", "bees", "bridges", "comets", "violins")


@contextmanager
def served(model: str, flags: list[str]) -> Iterator[tuple[str, int]]:
    """Its address and its process id."""
    started = time.perf_counter()
    with subprocess.Popen([JITNEY, "serve", model, "--port", "0", *flags], stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr is not None
        try:
            for line in server.stderr:
                if url := re.search(r"http://\S+", line):
                    print(f"listening after {time.perf_counter() - started:.1f} s")
                    yield url[0], server.pid
                    return
                print(line, end="", file=sys.stderr)
            raise SystemExit("the server did not start")
        finally:
            server.terminate()


def throughput(url: str, tokens: int, repeats: int) -> bool:
    client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0, timeout=300)

    def ask(seed: int) -> Any:
        messages: Any = [{"role": "user", "content": f"Write a long essay about {TOPICS[seed]}."}]
        return client.chat.completions.create(
            model="any", messages=messages, seed=seed, max_tokens=tokens, extra_body={"ignore_eos": True}
        )

    def run(clients: int) -> tuple[list[str], float]:
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            answers = list(pool.map(ask, range(len(TOPICS))))
        rate = sum(answer.usage.completion_tokens for answer in answers) / (time.perf_counter() - start)
        return [answer.choices[0].message.content for answer in answers], rate

    ask(0)
    ratios, same = [], True
    for _ in range(repeats):
        (alone, one), (together, eight) = run(1), run(len(TOPICS))
        ratios.append(eight / one)
        same &= alone == together
        print(f"one at a time {one:.1f} tokens/s, eight together {eight:.1f} tokens/s: {eight / one:.2f}x")
    print(f"median {statistics.median(ratios):.2f}x; the texts are {'the same' if same else 'DIFFERENT'}")
    return same


def huge(url: str, server: psutil.Process, repeats: int) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path: str, body: bytes) -> tuple[int, float]:
        start = time.perf_counter()
        try:
            status = direct.open(urllib.request.Request(url + path, body, {"Content-Type": "application/json"})).status
        except urllib.error.HTTPError as error:
            status = error.code
        return status, time.perf_counter() - start

    def requests(text: str) -> list[tuple[str, bytes]]:
        chat = {"messages": [{"role": "user", "content": text}]}
        bodies = {"/completions": {"prompt": text}, "/chat/completions": chat}
        return [(path, json.dumps(body | {"max_tokens": 1}).encode()) for path, body in bodies.items()]

    small, refused = requests("The ferry left")[0], True
    post(*small)
    before = peak = server.memory_info().rss
    for unit in ("The ferry left at nine. ", "a", " ", "<|im_end|>"):
        alone, beside, large = [], [], requests(unit * (4_000_000 // len(unit))) * 3
        for _ in range(repeats):
            alone.append(post(*small)[1])
            with ThreadPoolExecutor(7) as pool:
                answers = [pool.submit(post, *request) for request in (*large, small)]
                while not all(answer.done() for answer in answers):
                    peak = max(peak, server.memory_info().rss)
                    time.sleep(0.002)
            refused &= [answer.result()[0] for answer in answers] == [400] * 6 + [200]
            beside.append(answers[-1].result()[1])
        times = f"{statistics.median(alone):.3f} s alone and {statistics.median(beside):.3f} s beside them"
        print(f"six prompts of {unit!r}: a one-token request takes {times}; grown by {(peak - before) / 1e6:.0f} MB")
    return refused


def write_tasks(folder: Path, text: Path, count: int) -> list[str]:
    """One task for each kind of request, from the text's paragraphs. JSON is also YAML."""
    paragraphs = [line.split() for line in text.read_text(encoding="utf-8").splitlines() if len(line) > 400][:count]
    with (folder / "rows.jsonl").open("w") as rows:
        for words, other in zip(paragraphs, paragraphs[::-1], strict=True):
            choices = [words[24], " ".join(other[24:28])]
            print(json.dumps({"start": " ".join(words[:24]), "choices": choices, "all": " ".join(words)}), file=rows)
    kinds: dict[str, dict[str, Any]] = {
        "multiple_choice": {"doc_to_text": "start", "doc_to_choice": "choices", "doc_to_target": 0},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "all"},
        "generate_until": {
            "doc_to_text": "start",
            "doc_to_target": "all",
            "generation_kwargs": {"until": ["."], "max_gen_toks": 16, "do_sample": False},
        },
    }
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    for kind, fields in kinds.items():
        task = {"task": kind, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "output_type": kind}
        (folder / f"{kind}.yaml").write_text(json.dumps(task | fields))
    return list(kinds)


def lm_eval(url: str, options: argparse.Namespace) -> bool:
    from lm_eval import simple_evaluate
    from lm_eval.models.openai_completions import LocalCompletionsAPI
    from lm_eval.tasks import TaskManager

    from jitney.evaluation.harness import JitneyLM

    models = (
        LocalCompletionsAPI(f"{url}/completions", "huggingface", model=options.tokenizer, batch_size=4),
        JitneyLM(options.model, precision=options.precision),
    )
    with tempfile.TemporaryDirectory() as folder:
        tasks = write_tasks(Path(folder), options.text, options.documents)
        manager = TaskManager(include_path=folder, include_defaults=False)
        runs = [simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0) for model in models]
    same = True
    for task in tasks:
        over_http, direct = ([sample["filtered_resps"] for sample in run["samples"][task]] for run in runs)
        differing = [(a, b) for a, b in zip(over_http, direct, strict=True) if a != b]
        print(f"{task}: {len(differing)} of {len(direct)} documents differ", *differing, sep="\n  ")
        same &= not differing
    return same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=["throughput", "huge", "lm-eval"])
    parser.add_argument("model")
    parser.add_argument("--precision", default="fast")
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokenizer", help="the model's Hugging Face folder or id, for the harness")
    parser.add_argument("--text", type=Path, help="a file with a paragraph on each line")
    parser.add_argument("--documents", type=int, default=12)
    options, flags = parser.parse_known_args()
    if options.study == "lm-eval" and not (options.tokenizer and options.text):
        parser.error("lm-eval needs --tokenizer and --text")
    with served(options.model, ["--precision", options.precision, *flags]) as (url, pid):
        if options.study == "huge":
            return not huge(url, psutil.Process(pid), options.repeats)
        if options.study == "throughput":
            return not throughput(url, options.tokens, options.repeats)
        return not lm_eval(url, options)


if __name__ == "__main__":
    sys.exit(main())
