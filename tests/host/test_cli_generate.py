"""`jitney generate` and `jitney chat`."""

import json
import shutil
import signal
from datetime import date

import pyarrow.csv
import pyarrow.parquet
import pytest

import jitney as api
from jitney.engine.device.runner import Runner
from jitney.engine.generation.job import Job
from support.cli import jitney
from support.data import TINY

MODEL = TINY / "llama" / "model.gguf"
PROMPT = "The river rose"
SAMPLED = {"temperature": 1.5, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "repeat_penalty": 1.3, "repeat_last_n": 4}


@pytest.fixture(scope="module")
def session():
    return api.Session(api.load(MODEL))


def generate(*arguments, **keywords):
    return jitney("generate", MODEL, *arguments, **keywords)


def user(text):
    return {"role": "user", "content": text}


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def interrupt_at(monkeypatch, count):
    """Sends this process a Ctrl-C as the `count`th token is delivered."""
    deliver, seen = Job.deliver, []

    def delivering(job, *token):
        deliver(job, *token)
        seen.append(token)
        if len(seen) == count:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Job, "deliver", delivering)


def test_json_has_the_promised_keys_and_every_flag_reaches_the_session(session):
    flags = [part for name, value in SAMPLED.items() for part in (f"--{name.replace('_', '-')}", value)]
    found = generate("-p", PROMPT, "-n", 12, "--seed", 5, "--ignore-eos", "--logprobs", "--json", *flags).json
    turn = session.generate(PROMPT, max_tokens=12, seed=5, ignore_eos=True, logprobs=True, **SAMPLED)
    for key in ("text", "tokens", "prompt_tokens", "finish_reason", "seed", "token_logprobs", "sampling_logprobs"):
        assert found[key] == getattr(turn, key)
    assert found["settings"].items() >= SAMPLED.items()
    assert found["timings"].keys() == {"load_s", "compile_s", "prefill_s", "decode_s"}
    assert found["speculation"] == {"rounds": 0, "drafted": 0, "accepted": 0}
    assert found["route"] == {"device": "cpu", "backend": session.route.backend, "precision": "fast", "notices": []}
    assert found["reused"] == 0


def test_a_pipe_gets_the_exact_text_and_a_terminal_no_controls(session):
    text = session.generate(PROMPT, max_tokens=80, temperature=5, seed=3, ignore_eos=True).text
    assert not text.replace("\n", "").replace("\t", "").isprintable()
    arguments = "-p", PROMPT, "-n", 80, "--temp", 5, "-s", 3, "--ignore-eos"
    assert generate(*arguments).out == text
    assert not set(generate(*arguments, terminal=True).out) & set(map(chr, [*range(9), *range(11, 32), 127]))


def test_the_reported_seed_repeats_the_text():
    first = generate("-p", PROMPT, "-n", 12, "--temp", 1)
    seed = first.err.split("--seed ")[1].split("]")[0]
    assert generate("-p", PROMPT, "-n", 12, "--temp", 1, "--seed", seed).out == first.out


def test_it_says_what_cut_the_answer_short():
    assert "budget of 3 tokens" in generate("-p", PROMPT, "-n", 3).err
    assert "context of 24 is full" in generate("-p", PROMPT, "-n", -1, "-c", 24, "--ignore-eos").err


def test_stop_strings_end_it_and_held_text_is_not_lost(session):
    whole = session.generate("hi", max_tokens=4).text
    assert generate("-p", "hi", "-n", 4, "--stop", "never", "--stop", whole[1:3]).out == whole[:1]
    assert generate("-p", "hi", "-n", 4, "--stop", whole + "!").out == whole


def test_chat_system_and_special_tokens_shape_the_prompt(session):
    messages = [{"role": "system", "content": "Be brief."}, user(PROMPT)]
    found = generate("-p", PROMPT, "--chat", "--system", "Be brief.", "-n", 4, "--json").json
    turn = session.generate(messages, max_tokens=4)
    assert (found["prompt_tokens"], found["tokens"]) == (turn.prompt_tokens, turn.tokens)
    assert generate("-p", "<|im_start|>", "--parse-special", "-n", 0, "--json").json["prompt_tokens"] == 1
    assert generate("-p", "<|im_start|>", "-n", 0, "--json").json["prompt_tokens"] > 1


def test_a_prompt_from_windows_or_stdin_equals_a_typed_one(tmp_path):
    def scores(*arguments, **keywords):
        return generate(*arguments, "-n", 2, "--logprobs", "--json", **keywords).json["token_logprobs"]

    (tmp_path / "p").write_bytes("café\r\nau".encode("utf-16"))
    expected = scores("-p", "café\nau")
    assert scores("-f", tmp_path / "p", "--encoding", "utf-16") == expected
    assert scores("-f", "-", stdin="café\r\nau".encode("utf-8-sig")) == expected


def test_logprobs_are_a_table(session):
    turn = session.generate(PROMPT, max_tokens=2, logprobs=True)
    last = generate("-p", PROMPT, "-n", 2, "--logprobs").out.split("\n")[-2].split()
    assert (last[0], last[-2]) == (str(turn.tokens[1]), f"{turn.token_logprobs[1]:.4f}")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "exactly one of"),
        (["-p", "a", "-f", "b"], "exactly one of"),
        (["-p", ""], "has 0 tokens"),
        (["-p", PROMPT * 9, "-c", 8], "context of 8"),
        (["-p", "a", "--system", "s"], "needs --chat"),
        (["-p", "a", "--chat", "--parse-special"], "does not go with"),
        (["-p", "a", "--samples", 2], "--samples needs --prompts"),
        (["-p", "a", "-o", "out.jsonl"], "--output needs --prompts"),
        (["-p", "a", "--trace-layers"], "needs --trace"),
        (["-p", "a", "--trace", "no/such/folder.json"], "no folder"),
        (["-p", "a", "--verify", "coupled"], "needs --draft"),
        (["-p", "a", "--draft", "absent.gguf"], "absent.gguf"),
        (["-p", "a", "--temp", "nan"], "temperature is nan"),
        (["-p", "a", "--top-p", 1.5], "top_p is 1.5"),
        (["-p", "a", "-n", "many"], "--max-tokens"),
        (["-p", "a", "--device", "tpu"], "no tpu"),
        (["-f", "absent.txt"], "absent.txt: No such file"),
        (["--prompts", "p.txt", "--json"], "need -o"),
    ],
)
def test_mistakes_are_refused(arguments, cause):
    assert cause in generate(*arguments).refusal


def test_a_stage_that_greedy_decoding_ignores_is_pointed_out():
    assert "--top-k changes nothing" in generate("-p", PROMPT, "-n", 0, "--top-k", 5).err


def test_ctrl_c_keeps_the_tokens_so_far(monkeypatch):
    interrupt_at(monkeypatch, 3)
    result = generate("-p", PROMPT, "--ignore-eos", "--json")
    found = json.loads(result.out)
    assert (result.status, found["finish_reason"], len(found["tokens"])) == (130, "cancelled", 3)


def test_a_failing_device_exits_1(monkeypatch):
    def fail(*_, **__):
        raise MemoryError("no room for the cache")

    monkeypatch.setattr(Runner, "run", fail)
    result = generate("-p", PROMPT)
    assert (result.status, result.err) == (1, "error: cpu failed: no room for the cache\n")


def test_a_draft_model_leaves_greedy_text_alone(session):
    found = generate("-p", PROMPT, "-n", 9, "--draft", MODEL, "--spec", "throughput_gate=0", "--json").json
    assert found["tokens"] == session.generate(PROMPT, max_tokens=9).tokens
    assert found["speculation"]["accepted"] == found["speculation"]["drafted"] > 0


def test_the_trace_has_every_kind_of_event(tmp_path):
    assert generate("-p", PROMPT, "-n", 3, "--trace", tmp_path / "t.json", "--trace-layers").status == 0
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert {event["name"] for event in events} == {"prefill", "decode", "callback", "layer 0", "layer 1"}
    assert all(event["ph"] == "X" and event["dur"] >= 0 and {"ts", "pid", "tid"} <= event.keys() for event in events)


def test_no_output_replaces_an_input(tmp_path):
    model, prompts = shutil.copy(MODEL, tmp_path / "m.gguf"), tmp_path / "p.txt"
    prompts.write_text("a\n")
    (tmp_path / "link").symlink_to(prompts)
    for flags in (["-o", tmp_path / "link"], ["-o", model], ["--trace", model], ["--trace", prompts]):
        refusal = jitney("generate", model, "--prompts", prompts, "--overwrite", *flags).refusal
        assert ("being read" if flags[0] == "-o" else "something else") in refusal
    assert (model.read_bytes(), prompts.read_text()) == (MODEL.read_bytes(), "a\n")


def test_many_come_in_input_order_and_each_can_be_repeated_alone(session, tmp_path):
    prompts = [PROMPT * 3, [user("Why?")], "a\u2028b"]
    given = [{"id": "long", "prompt": prompts[0]}, {"messages": prompts[1]}, {"prompt": prompts[2], "topic": "x"}]
    source, out = tmp_path / "p.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(json.dumps(row, ensure_ascii=False) + "\r\n\r\n" for row in given), "utf-8-sig")
    result = generate("--prompts", source, "-o", out, "--samples", 2, "--batch-size", 4, "--temp", 1, "-n", 6, "--json")
    rows = rows_of(out)
    assert [(row["id"], row["sample"]) for row in rows] == [(id_, n) for id_ in ("long", 1, 2) for n in (0, 1)]
    for at, row in enumerate(rows):
        assert row["tokens"] == session.generate(prompts[at // 2], max_tokens=6, temperature=1, seed=row["seed"]).tokens
        assert row["format_version"] == 1
    assert (result.json["rows"], result.json["tokens"]) == (6, sum(len(row["tokens"]) for row in rows))
    assert "not used: topic" in result.err


def test_a_table_may_mix_prompts_and_messages_and_an_id_may_be_a_date(session, tmp_path):
    table = pyarrow.table(
        {"id": [date(2020, 1, 2), None], "prompt": [PROMPT, ""], "messages": ["", json.dumps([user("a")])]}
    )
    pyarrow.csv.write_csv(table, tmp_path / "p.csv")
    pyarrow.parquet.write_table(table, tmp_path / "p.parquet")
    expected = [session.generate(prompt, max_tokens=3).tokens for prompt in (PROMPT, [user("a")])]
    for name in ("p.csv", "p.parquet"):
        rows = map(json.loads, generate("--prompts", tmp_path / name, "-n", 3, "--batch-size", 1).out.splitlines())
        assert [(row["id"], row["tokens"]) for row in rows] == [("2020-01-02", expected[0]), (1, expected[1])]
    assert "p.parquet, row 0" in generate("--prompts", tmp_path / "p.parquet", "-c", 4).refusal


def test_an_existing_output_is_replaced_only_on_request_and_by_a_run_that_starts(session, tmp_path):
    source, out = tmp_path / "p.txt", tmp_path / "out.jsonl"
    source.write_text(f"\n{PROMPT}\n")
    out.write_text("precious")
    assert "--overwrite" in generate("--prompts", source, "-o", out).refusal
    assert "p.txt, line 2" in generate("--prompts", source, "-o", out, "--overwrite", "-c", 4).refusal
    assert out.read_text() == "precious"
    assert generate("--prompts", source, "-o", out, "--overwrite", "--chat", "-n", 3).status == 0
    assert [row["tokens"] for row in rows_of(out)] == [session.generate([user(PROMPT)], max_tokens=3).tokens]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"question": "a"}', "it has 'question'"),
        ('{"prompt": "a", "messages": []}', "one of the fields"),
        ('{"prompt": 7}', "must be text"),
        ('{"messages": [{"role": "robot", "content": "a"}]}', "robot"),
        ('{"prompt": "a"', "not JSON"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(tmp_path, line, cause):
    (tmp_path / "p.jsonl").write_text(f'{{"prompt": "fine"}}\n{line}\n')
    message = generate("--prompts", tmp_path / "p.jsonl").refusal
    assert "line 2" in message and cause in message


def test_ctrl_c_keeps_the_finished_rows(monkeypatch, tmp_path):
    """The context ends the second row after two tokens, while the first is still running."""
    length = len(api.load_tokenizer(MODEL).encode(PROMPT * 9))
    (tmp_path / "p.txt").write_text(f"a\n{PROMPT * 9}\nb\n")
    conclude = Job.conclude
    monkeypatch.setattr(Job, "conclude", lambda *given: (conclude(*given), interrupt(given[0])))

    def interrupt(job):
        if job.finish_reason == "context":
            signal.raise_signal(signal.SIGINT)

    flags = "-o", tmp_path / "o", "-c", length + 2, "--ignore-eos"
    assert generate("--prompts", tmp_path / "p.txt", *flags).status == 130
    assert [(row["id"], len(row["tokens"])) for row in rows_of(tmp_path / "o")] == [(1, 2)]


def chat(lines, *arguments):
    return jitney("chat", MODEL, *arguments, stdin=lines.encode())


def test_a_chat_keeps_its_history_and_reuses_it(session):
    turns = chat("\ufeffone\r\n\r\ntwo \\\nlines\n/clear\none\n/exit\nunsaid\n", "-n", 4, "-s", 9, "--json").json[
        "turns"
    ]
    settings = {"max_tokens": 4, "temperature": 0.7, "top_p": 0.9}
    first = session.generate([user("one")], seed=9, **settings)
    history = [user("one"), {"role": "assistant", "content": first.text}, user("two \nlines")]
    second = session.generate(history, seed=10, **settings)
    expected = [first, second, session.generate([user("one")], seed=11, **settings)]
    assert [(t["prompt_tokens"], t["tokens"]) for t in turns] == [(t.prompt_tokens, t.tokens) for t in expected]
    assert turns[0]["reused"] == 0 and turns[1]["reused"] >= first.prompt_tokens


def test_a_full_context_is_announced_and_clear_empties_it(session):
    result = chat("one\ntwo\n/clear\none\n", "-n", 4, "--temp", 0, "-c", 32)
    assert result.out == f"{session.generate([user('one')], max_tokens=4).text}\n" * 2
    assert result.err.count("context is full") == 1 and "/clear starts" in result.err


def test_ctrl_c_ends_a_piped_chat(monkeypatch):
    interrupt_at(monkeypatch, 2)
    result = chat("one\ntwo\n", "--ignore-eos", "--json")
    assert result.status == 130
    assert [len(turn["tokens"]) for turn in json.loads(result.out)["turns"]] == [2]
