import sys
from types import SimpleNamespace

import numpy as np
import pytest

import jitney
from jitney.evaluation.harness import JitneyLM
from support.cli import jitney as command
from support.evaluation import DATA, LLAMA, TASK_CONTEXT, own_tasks_only, references, run_tasks, session, with_bos


def generate(model, *settings):
    return model.generate_until([SimpleNamespace(args=("Q: 2 + 2 =", own)) for own in settings])


@pytest.fixture(scope="module")
def model():
    return JitneyLM(session(context=TASK_CONTEXT, precision="exact"), batch_size=4)


@pytest.mark.parametrize("case", ["plain", "chat", "bos"])
def test_tasks_match_the_hf_model(model, case, tmp_path, caplog):
    if case == "bos":
        model = JitneyLM(with_bos(tmp_path), max_length=TASK_CONTEXT, batch_size="4", device="cuda:0")
    found, expected = run_tasks(model, chat=case == "chat"), references()["tasks"][case]
    assert found["local_generation"] == expected["local_generation"]
    for task in ("local_choice", "local_rolling"):
        np.testing.assert_allclose(found[task]["responses"], expected[task]["responses"], rtol=1e-5)
        assert found[task]["metrics"] == pytest.approx(expected[task]["metrics"], rel=1e-4)
    assert "1 of 5 requests lose their start" in caplog.text


def test_sampling_follows_the_harnesss_seed_and_repeats_differ(model):
    def sample():
        np.random.seed(7)
        return generate(model, *[{"temperature": 1.0, "top_k": 50, "max_gen_toks": 6}] * 3)

    assert sample() == sample()
    assert len(set(sample())) == 3


def test_a_special_token_can_be_a_stop(model):
    assert model._settings({"until": ["<|im_start|>", " ", "\n"], "max_gen_toks": 4})["stop_tokens"] == [1]


def test_what_cannot_be_done_is_refused(model):
    with pytest.raises(jitney.JitneyError, match="num_beams"):
        generate(model, {"num_beams": 4, "max_gen_toks": 4})
    with pytest.raises(jitney.JitneyError, match="max_gen_toks is 256"):
        generate(model, {})
    with pytest.raises(jitney.JitneyError, match="continuation has 100 tokens"):
        model.loglikelihood([SimpleNamespace(args=("a", "1" * 100))])
    with pytest.raises(jitney.JitneyError, match="no argument 'delta'"):
        JitneyLM(LLAMA, delta="weights")


def test_habits_of_the_hf_model_are_taken(caplog):
    habits = {"trust_remote_code": True, "dtype": "bfloat16", "revision": "main", "add_bos_token": False}
    model = JitneyLM(session(context=TASK_CONTEXT, precision="exact"), chat_template_args={"x": 1}, **habits)
    assert "dtype=bfloat16 is not applied" in caplog.text
    assert model.get_model_info()["receipt"]["settings"]["chat_template_kwargs"] == {"x": 1}
    for name, value in (("add_bos_token", True), ("parallelize", True), ("device", "cuda:3"), ("think_end_token", 999)):
        with pytest.raises(jitney.JitneyError, match=name):
            JitneyLM(LLAMA, **{name: value})
    with pytest.raises(jitney.JitneyError, match="`jitney pull owner/absent@step8`"):
        JitneyLM("owner/absent", revision="step8")


def test_an_id_can_end_the_thinking(model):
    ids = model.session.generate("Q: 2 + 2 =", max_tokens=6).tokens
    last = max(at for at, token in enumerate(ids) if token == ids[2])
    for given in (ids[2], str(ids[2])):
        found = generate(JitneyLM(model.session, think_end_token=given, batch_size=4), {"max_gen_toks": 6})
        assert found == [model.tokenizer.decode(ids[last + 1 :]).lstrip()] != [""]


def test_an_empty_choice_is_not_certain(model):
    with pytest.raises(jitney.JitneyError, match="no token to score"):
        model.loglikelihood([SimpleNamespace(args=("a", ""))])


def test_a_continuation_that_starts_inside_a_token_gets_a_notice(model, caplog):
    model.loglikelihood([SimpleNamespace(args=pair) for pair in (("in th", "e night"), ("in the", " night"))])
    assert "1 of 2 continuations start inside a token" in caplog.text


def test_an_eval_is_reproduced_and_shown(tmp_path):
    flags = "--num_fewshot", 1, "--limit", 3, "--seed", 5, "--apply_chat_template", "--system_instruction", "Hi."
    arguments = "eval", LLAMA, "--include_path", DATA / "tasks", "--context", TASK_CONTEXT, "--batch_size", 4
    with own_tasks_only():
        tasks = "--tasks", "local_generation,local_choice", "--trust_remote_code", "-o", tmp_path / "out"
        found = command(*arguments, *tasks, *flags, "--json").json
        assert jitney.reproduce(found).identical
        (written,) = tmp_path.glob("out/*/results_*.json")
        assert command("reproduce", written).out.startswith("Identical")
        assert jitney.reproduce(found | {"system_instruction": "Go."}).cause == "other tokens were scored"
        found["results"]["local_choice"]["acc,none"] += 0.5
        assert "edited" in jitney.reproduce(found).cause
        # Format 1 had neither settings nor numbers.
        old = found["config"]["receipt"]
        old = {"format": 1, "kind": "eval"} | {name: old[name] for name in ("model", "environment")}
        old["model"]["tokenizer"] = jitney.load_tokenizer(LLAMA).format_1().digest
        again = jitney.reproduce(found | {"chat_template": "...", "config": found["config"] | {"receipt": old}})
        assert [difference.name for difference in again.differences] == ["results.local_choice.acc,none"]
    assert "local_choice 1 3 of 5 acc" in " ".join(jitney.show(written).split())


def test_the_command_needs_no_torch(monkeypatch):
    for name in ("torch", "transformers"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    arguments = "eval", LLAMA, "--include-path", DATA / "tasks", "--context", TASK_CONTEXT, "--batch_size", 4
    expected = references()["tasks"]["plain"]["local_rolling"]["metrics"]["bits_per_byte,none"]
    with own_tasks_only():
        found = command(*arguments, "-t", "local_rolling", "local_choice", "--json").json
        assert f"{expected:.4f}" in command(*arguments, "--tasks", "local_rolling").out
        assert "Tasks not found: absent" in command(*arguments, "--tasks", "absent").refusal
        assert command(*arguments, "--no-such-flag").status == 2
    assert found["results"]["local_rolling"]["bits_per_byte,none"] == pytest.approx(expected, rel=1e-5)
    assert not {"torch", "transformers"} & sys.modules.keys()
    assert found["config"]["receipt"]["environment"]["precision"] == "exact"
