"""Arguments of the chat template reach it from every verb that generates, and reasoning stays off standard output."""

import asyncio
import shutil
from types import SimpleNamespace

import pytest

from jitney import load, load_tokenizer, score
from jitney.cli import turns
from jitney.embedded import EmbeddedBackend, Request
from jitney.engine.results import Token
from support.cli import jitney
from support.data import TINY
from support.serving import serve_command
from support.templates import OWN

HI = [{"role": "user", "content": "Hi"}]
FLAG = ("--chat-template-kwargs", '{"markers": 7}')


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its prompt has as many tokens as the argument `markers` says."""
    folder = shutil.copytree(TINY / "llama" / "hf", tmp_path_factory.mktemp("model") / "hf")
    (folder / "chat_template.jinja").write_text("{{ '<|im_start|>' * markers | default(1) }}")
    return folder


def test_generate_and_chat(model):
    assert jitney("generate", model, "--chat", "-p", "Hi", "-n", 0, "--json", *FLAG).json["prompt_tokens"] == 7
    assert jitney("chat", model, "-n", 0, "--json", *FLAG, stdin=b"Hi\n").json["turns"][0]["prompt_tokens"] == 7


def test_the_server_has_defaults_that_a_request_overrides(model):
    def visit(client):
        for own, count in [({}, 7), ({"markers": 3}, 3)]:
            body = {"messages": HI, "max_tokens": 0, "chat_template_kwargs": own}
            assert client.ask("/v1/chat/completions", body)[1]["usage"]["prompt_tokens"] == count

    serve_command(visit, model, "--no-warmup", *FLAG)


def test_opposite_system_prompts_score_as_the_prompts_that_generation_sees(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "hf")
    (folder / "chat_template.jinja").write_text(OWN["mistral_nemo"])
    tokenizer, rows = load_tokenizer(folder), []
    for system in ("Agree.", "Refuse."):
        messages = [{"role": "system", "content": system}, *HI, {"role": "assistant", "content": "Yes"}]
        context = tokenizer.encode(f"[INST]{system}\n\nHi[/INST]", bos=True)
        rows += [{"messages": messages}, {"context": context, "continuation": [*tokenizer.encode("Yes"), 2]}]
    agree, agree_ids, refuse, refuse_ids = (row["logprob"] for row in score(load(folder), rows))
    assert agree == pytest.approx(agree_ids, abs=1e-5) and refuse == pytest.approx(refuse_ids, abs=1e-5)
    assert abs(agree - refuse) > 1e-2


def test_an_embedded_model(model):
    request = Request(HI, max_tokens=0, chat_template_kwargs={"markers": 7})
    assert asyncio.run(EmbeddedBackend(model).complete(request)).usage.prompt_tokens == 7


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (FLAG, "needs --chat"),
        (("--chat", FLAG[0], "{'a': 1}"), "not JSON"),
        (("--chat", FLAG[0], "[]"), "must be an object"),
        (("--chat", FLAG[0], '{"messages": []}'), "cannot set messages"),
        (("--chat", FLAG[0], '{"enable_thinking": "false"}'), "must be true or false"),
    ],
)
def test_bad_arguments_are_named(model, flags, message):
    result = jitney("generate", model, "-p", "Hi", *flags)
    assert (result.status, message in result.err) == (2, True)


def test_reasoning_goes_to_standard_error(capsys):
    def generate(prompt, on_token, cancel):
        for text, reasoning in [("", ""), ("", "Hm"), ("", "."), ("Six", "")]:
            on_token(Token(0, text, 0.0, 0.0, (), reasoning))
        return SimpleNamespace(text="Six", tool_calls=None)

    turns.run_turn(SimpleNamespace(generate=generate), HI, show=True)
    assert capsys.readouterr() == ("Six", "[reasoning: Hm.]\n")
