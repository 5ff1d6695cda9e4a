"""What all commands share, and the commands that do not generate."""

import json
import logging
import os
import subprocess
import sys
import warnings

import gguf
import pytest
import tokenizers

from jitney import files
from jitney.cli import output
from jitney.engine.device.runner import Runner
from jitney.model.errors import JitneyError
from jitney.model.files.gguf_file import open_gguf
from jitney.model.files.gguf_writer import write_gguf
from jitney.model.files.palette import PALETTE
from jitney.model.text import loading
from support.cli import jitney
from support.data import TINY

MODEL, FOLDER = TINY / "llama" / "model.gguf", TINY / "llama" / "hf"


def test_help_tokenize_and_early_refusals_import_nothing_slow():
    script = f"""
import sys
from jitney.cli import main
for arguments in (["--help"], ["--version"], ["inspect", "--help"], ["tokenize", {str(MODEL)!r}, "-p", "a"]):
    assert main(arguments) == 0
assert main(["generate", "absent.gguf", "-p", "a"]) == 2
assert main(["perplexity", {str(MODEL)!r}, "absent.txt"]) == 2
assert not {{"jax", "flax", "ml_dtypes", "huggingface_hub", "jinja2"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


def test_a_closed_pipe_is_quiet():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([sys.executable, "-m", "jitney", "--version"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_jax_is_configured_and_an_unusable_cache_folder_is_no_error(tmp_path):
    script = """
import os, sys
import platformdirs
from pathlib import Path
from jitney.cli.sessions import configure_jax
import jax
platformdirs.user_cache_path = lambda name: Path(sys.argv[1], "file", name)
configure_jax("cpu")
assert (jax.config.jax_platforms, jax.config.jax_compilation_cache_dir) == ("cpu", None)
platformdirs.user_cache_path = lambda name: Path(sys.argv[1], name)
configure_jax("cpu")
jax.jit(lambda x: x + 1)(1)
"""
    (tmp_path / "file").touch()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, env=environment)
    assert list((tmp_path / "jitney" / "compiled").iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tokenise"], "Did you mean 'tokenize'"),
        (["tokenize", MODEL, "--txt", "a"], "--txt"),
        (["tokenize", MODEL], "--text or --file"),
        (["tokenize", MODEL, "--file", FOLDER], "Is a directory"),
        (["tokenize", MODEL, "--file", MODEL, "--encoding", "klingon"], "klingon"),
        (["tokenize", MODEL, "--text", "\udce9"], "not valid Unicode"),
        (["inspect", "\x1b]0;[red]x\x07.gguf"], "\\x1b]0;[red]x\\x07.gguf"),
        (["convert", MODEL, "out.gguf", "--type", "q3"], "q8_0"),
        (["bench", MODEL, "-c", 16, "-p", 16], "room for 15"),
        (["pull", "nonsense"], "smollm2-135m"),
    ],
)
def test_mistakes_get_one_plain_line(arguments, cause):
    message = jitney(*arguments).refusal
    assert cause in message and message.count("\n") == 1


def test_notices_and_warnings_appear_once_and_plainly(monkeypatch):
    load = loading.load_tokenizer

    def noisy(*arguments, **keywords):
        for _ in range(2):
            logging.getLogger("jitney.part").warning("logged 100%")
            warnings.warn("warned", stacklevel=1)
        return load(*arguments, **keywords)

    monkeypatch.setattr(loading, "load_tokenizer", noisy)
    assert jitney("tokenize", MODEL, "-p", "a").err == "notice: logged 100%\nnotice: warned\n"


def test_json_is_strict_and_keeps_every_digit():
    assert json.loads(output.to_json({"a": (0.1 + 0.2, float("-inf"))})) == {"a": [0.30000000000000004, None]}


def test_a_table_aligns_wide_characters_and_disarms_cells(capsys):
    output.print_table([("你好", 1), ("\x1b[2J\n", 20)], ("[b]", "n"), right=(1,))
    assert capsys.readouterr().out == "[b]         n\n你好        1\n\\x1b[2J\\n  20\n"


def test_progress_in_a_log_is_brief(capsys):
    with output.progress("rows") as update:
        for done in range(101):
            update(done, 100)
    assert capsys.readouterr() == ("", "rows: 100/100\n")


def test_text_files(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes("é\r\nb\rc".encode("utf-8-sig"))
    assert (files.read_text(path), files.read_exactly(path)) == ("é\nb\nc", "\ufeffé\r\nb\rc")
    path.write_bytes("café au".encode("cp1252"))
    assert files.read_text(path, "cp1252") == "café au"
    with pytest.raises(JitneyError, match=r"a\.txt is not utf-8 text: byte 0xe9 at offset 3.*--encoding"):
        files.read_text(path)
    path.write_bytes("plain".encode("utf-16-le"))
    with pytest.raises(JitneyError, match="--encoding"):
        files.read_text(path)


def test_tokenize_takes_a_file_exactly(tmp_path):
    text = "\ufeffcafé\r\n 1\n"
    (tmp_path / "a").write_bytes(text.encode())
    expected = tokenizers.Tokenizer.from_file(str(FOLDER / "tokenizer.json")).encode(text).ids
    assert jitney("tokenize", MODEL, "--file", tmp_path / "a", "--json").json == {"tokens": expected}
    table = jitney("tokenize", FOLDER, "--text", text).out.splitlines()
    assert [int(line.split()[0]) for line in table[1:]] == expected


def test_no_bos_on_a_file_that_holds_only_a_vocabulary(tmp_path):
    model = tmp_path / "vocabulary.gguf"
    write_gguf(model, open_gguf(MODEL).metadata | {"tokenizer.ggml.add_bos_token": True}, [], print)
    with_bos, without = (jitney("tokenize", model, "-p", "a", "--ids", *flag).json for flag in ([], ["--no-bos"]))
    assert with_bos == [loading.load_tokenizer(model).bos_id, *without]


def test_convert_then_inspect(tmp_path):
    out = tmp_path / "m.gguf"
    assert jitney("convert", FOLDER, out, "--type", "q8_0", "--json").json["bytes"] == out.stat().st_size
    found, tensors = jitney("inspect", out, "--json", "--tensors").json, gguf.GGUFReader(out).tensors
    assert {(t["name"], t["type"], t["bytes"]) for t in found["tensors"]} == {
        (t.name, t.tensor_type.name, t.n_bytes) for t in tensors
    }
    assert found["parameters"] == sum(t.n_elements for t in tensors)
    assert found["config"]["width"] == json.loads((FOLDER / "config.json").read_text())["hidden_size"]
    assert found["tokenizer"]["chat_template"] == (FOLDER / "chat_template.jinja").read_text()
    assert "BF16" not in jitney("inspect", out).out and "Q8_0" in jitney("inspect", out).out
    assert "notice: the model was already quantized" in jitney("convert", out, tmp_path / "4", "--type", "q4_0").err


def test_inspect_describes_a_model_that_cannot_run_and_disarms_its_metadata(tmp_path):
    (tmp_path / "m.gguf").write_bytes(
        MODEL.read_bytes().replace(b"llama", b"\x1b[2Ja").replace(b"{% for", b"\x1b]0;x\7")
    )
    result = jitney("inspect", tmp_path / "m.gguf", terminal=True)
    assert "cannot run" in result.out and "\\x1b]0;x\\x07" in result.out and "\x1b" not in result.out


def test_pull_lists_the_palette():
    assert [line.split() for line in jitney("pull").out.splitlines()[1:]] == list(map(list, PALETTE.items()))


def test_bench_prefills_the_whole_prompt_in_every_run(monkeypatch):
    prefill, fed = Runner.prefill, []

    def counting(runner, sequences):
        fed.append(sequences[0].unfilled)
        return prefill(runner, sequences)

    monkeypatch.setattr(Runner, "prefill", counting)
    found = jitney("bench", MODEL, "-p", 40, "-n", 4, "-r", 3, "--json").json
    assert fed == [39] * 4
    for name, tokens in (("prefill", 40), ("decode", 4)):
        assert (found[name]["tokens"], found[name]["tokens_per_s"]) == (tokens, sorted(found[name]["runs"])[1])
