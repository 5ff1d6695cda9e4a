"""Measures `jitney serve`, which it starts on a free port of 127.0.0.1.

    python experiments/server.py throughput MODEL.gguf
    python experiments/server.py huge MODEL.gguf
    python experiments/server.py pause MODEL.gguf
    python experiments/server.py client MODEL
    python experiments/server.py lm-eval MODEL --tokenizer FOLDER --text wiki.test.raw

`throughput` sends eight seeded chats one by one and then together, and compares the texts and the tokens per second.
`huge` sends six prompts of 4 MB at once, and reports the server's memory and how long a small request takes meanwhile.
`pause` sends a prompt of 2,000 tokens while another answer streams, and reports that stream's longest pause.
`client` uses the `openai` client's `parse` helper, and lets the model call a tool. Its chat template must have tools.
`lm-eval` runs one set of tasks through the harness's `local-completions` and the model of `jitney eval`, and
compares every request's result. It needs `lm-eval[api]` and transformers. Other flags go to `jitney serve`.
"""

import argparse
import json
import random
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
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, Literal

import openai
import psutil
import pydantic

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


def throughput(client: openai.OpenAI, tokens: int, repeats: int) -> bool:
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

    def requests(prompt: Any, content: Any) -> list[tuple[str, bytes]]:
        chat = {"messages": [{"role": "user", "content": content}]}
        bodies = {"/completions": {"prompt": prompt}, "/chat/completions": chat}
        return [(path, json.dumps(body | {"max_tokens": 1}).encode()) for path, body in bodies.items()]

    units = ("The ferry left at nine. ", "a", " ", "<|im_end|>")
    kinds = {repr(unit): requests(*[unit * (4_000_000 // len(unit))] * 2) for unit in units}
    kinds["ids, or of text parts"] = requests([300] * 800_000, [{"type": "text", "text": "ab"}] * 125_000)
    small, refused = requests("The ferry left", "")[0], True
    post(*small)
    before = peak = server.memory_info().rss
    for kind, pair in kinds.items():
        alone, beside = [], []
        for _ in range(repeats):
            alone.append(post(*small)[1])
            with ThreadPoolExecutor(7) as pool:
                answers = [pool.submit(post, *request) for request in (*pair * 3, small)]
                while not all(answer.done() for answer in answers):
                    peak = max(peak, server.memory_info().rss)
                    time.sleep(0.002)
            refused &= [answer.result()[0] for answer in answers] == [400] * 6 + [200]
            beside.append(answers[-1].result()[1])
        times = f"{statistics.median(alone):.3f} s alone and {statistics.median(beside):.3f} s beside them"
        print(f"six prompts of {kind}: a one-token request takes {times}; grown by {(peak - before) / 1e6:.0f} MB")
    return refused


def pause(client: openai.OpenAI, repeats: int) -> bool:
    def prefill(seed: int) -> tuple[float, float]:
        start, ids = time.perf_counter(), random.Random(seed).choices(range(10, 300), k=2000)
        client.completions.create(model="any", prompt=ids, max_tokens=1)
        return start, time.perf_counter()

    def beside_a_stream(seed: int) -> tuple[float, float]:
        """The longest time between two of the stream's tokens, and the time that the long prompt takes."""
        options = {"max_tokens": 1900, "logprobs": 0, "extra_body": {"ignore_eos": True}}  # an event for each token
        with client.completions.create(model="any", prompt="Once", stream=True, **options) as stream:
            times = [time.perf_counter() for _ in islice(stream, 8)][-1:]
            with ThreadPoolExecutor(1) as pool:
                long = pool.submit(prefill, seed)
                for _ in stream:
                    times.append(time.perf_counter())
                    if long.done():
                        break
                else:
                    raise SystemExit("the stream ended before the prefill did")
        start, end = long.result()
        return max(later - earlier for earlier, later in pairwise(times)), end - start

    beside_a_stream(0)  # compiles
    shares = []
    for seed in range(1, repeats + 1):
        (start, end), (longest, beside) = prefill(seed + repeats), beside_a_stream(seed)
        shares.append(longest / (end - start))
        print(
            f"2,000 tokens take {end - start:.2f} s alone and {beside:.2f} s beside a stream, whose longest pause is "
            f"{longest:.2f} s: {shares[-1]:.0%} of the prefill alone"
        )
    return max(shares) < 0.25


class HighTide(pydantic.BaseModel):
    """Gives the time of the next high tide in a port."""

    port: Literal["Hull", "Leith", "Dover"]


class River(pydantic.BaseModel):
    name: str
    continent: Literal["Africa", "America", "Asia", "Europe"]


def use_the_client(client: openai.OpenAI) -> bool:
    chat, ask = client.chat.completions, {"model": "any", "temperature": 0, "max_tokens": 100}
    messages: Any = [{"role": "user", "content": "Which river flows through Cairo, and on which continent?"}]
    river = chat.parse(messages=messages, response_format=River, **ask).choices[0].message.parsed
    print(f"parse: {river!r}")

    ask["tools"] = [openai.pydantic_function_tool(HighTide, name="high_tide")]
    messages = [{"role": "user", "content": "When is the next high tide in Leith?"}]
    with chat.stream(messages=messages, tool_choice="required", parallel_tool_calls=False, **ask) as stream:
        messages.append(stream.get_final_completion().choices[0].message)
    (call,) = messages[-1].tool_calls
    print(f"first turn, streamed: {call.function.name}({call.function.parsed_arguments})")
    messages.append({"role": "tool", "tool_call_id": call.id, "content": "06:41"})
    answer = chat.create(messages=messages, **ask).choices[0]
    print(f"second turn ({answer.finish_reason}): {answer.message.content or answer.message.tool_calls}")
    return isinstance(river, River) and "6:41" in (answer.message.content or "")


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
    parser.add_argument("study", choices=["throughput", "huge", "pause", "client", "lm-eval"])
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
        client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0, timeout=300)
        studies = {
            "throughput": lambda: throughput(client, options.tokens, options.repeats),
            "huge": lambda: huge(url, psutil.Process(pid), options.repeats),
            "pause": lambda: pause(client, options.repeats),
            "client": lambda: use_the_client(client),
            "lm-eval": lambda: lm_eval(url, options),
        }
        return not studies[options.study]()


if __name__ == "__main__":
    sys.exit(main())
