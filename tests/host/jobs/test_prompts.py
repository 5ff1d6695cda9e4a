"""`generate --prompts` as a job."""

import fcntl
import shutil
import signal
import subprocess
import sys

import pyarrow.parquet
import pytest

from jitney.engine.generation.batch import Batch
from support.backends import needs_native
from support.cli import jitney
from support.scoring import MODEL, read_rows, write_rows

pytestmark = needs_native
SAMPLED = ("--samples", 2, "--batch-size", 4, "--temp", 1, "-n", 6)
# The command line, twice: first the disk fills, and then it is killed once it has written more.
UNLUCKY = """
import os, resource, signal, sys
import jitney.cli
from jitney.engine.generation.batch import Batch

out, *command = sys.argv[1:]
limits, step = resource.getrlimit(resource.RLIMIT_FSIZE), Batch.step
resource.setrlimit(resource.RLIMIT_FSIZE, (30000, limits[1]))
assert jitney.cli.main(command) == 2
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
Batch.step = lambda batch: os.kill(os.getpid(), signal.SIGKILL) if os.path.getsize(out) > 30000 else step(batch)
jitney.cli.main(command)
"""


def generate(source, out, *flags):
    return jitney("generate", MODEL, "--prompts", source, "-o", out, "--json", *SAMPLED, *flags)


def prompts(folder, count, name="p.jsonl"):
    return write_rows(folder / name, [{"prompt": f"Number {number} is"} for number in range(count)])


def test_a_draft_that_has_changed_in_place_makes_another_job(tmp_path):
    source, out, draft = prompts(tmp_path, 1), tmp_path / "out.jsonl", shutil.copyfile(MODEL, tmp_path / "draft.gguf")
    flags = "--draft", draft, "--seed", 1, "-n", 0
    assert [generate(source, out, *flags).json["resumed"] for _ in range(2)] == [0, 1]
    draft.write_bytes(draft.read_bytes()[:-256] + bytes(256))
    assert "draft_files" in generate(source, out, *flags).refusal


def test_an_interrupted_job_resumes_with_its_own_seed_to_the_same_bytes(tmp_path, monkeypatch):
    source, out, step = prompts(tmp_path, 9), tmp_path / "out.jsonl", Batch.step

    def until_written(batch):
        if out.stat().st_size:
            raise KeyboardInterrupt
        return step(batch)

    monkeypatch.setattr(Batch, "step", until_written)
    interrupted = generate(source, out)
    assert interrupted.status == 130 and "same command resumes" in interrupted.err
    monkeypatch.undo()
    assert "temperature" in generate(source, out, "--temp", 0.5).refusal
    assert "was 'generate'" in jitney("score", MODEL, source, "-o", out).refusal
    with out.open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another process" in generate(source, out, "--overwrite").refusal
    resumed = generate(source, out).json
    assert 0 < resumed["resumed"] < 9 and resumed["rows"] == 18
    generate(source, tmp_path / "whole.jsonl", "--seed", resumed["seed"])
    whole = (tmp_path / "whole.jsonl").read_bytes()
    assert out.read_bytes() == whole
    out.write_bytes(whole[:-30])
    assert generate(source, out).status == 0 and out.read_bytes() == whole
    for index in range(2):
        generate(source, tmp_path / f"part-{index}", "--seed", resumed["seed"], "--shard", f"{index}/2")
    assert jitney("merge", tmp_path / "part-?", "-o", tmp_path / "merged").status == 0
    assert (tmp_path / "merged").read_bytes() == whole


def test_files_of_a_folder_draw_their_own_noise_and_a_bad_row_can_be_passed(tmp_path):
    (folder := tmp_path / "in").mkdir()
    prompts(folder, 1, "a.jsonl")
    write_rows(folder / "b.jsonl", [{"prompt": "Number 0 is"}, {"prompt": 7}])
    summary = generate(folder, f"{tmp_path}/out/", "--keep-going", "--output-format", "parquet").json
    a, b = (pyarrow.parquet.read_table(tmp_path / "out" / f"{name}.parquet").to_pydict() for name in "ab")
    assert (summary["errors"], len({*a["seed"], *b["seed"][:2]})) == (1, 4)
    assert [(error or "")[:6] for error in b["error"]] == ["", "", "line 2", "line 2"]


@pytest.mark.exhaustive
def test_a_row_may_have_a_constraint_of_its_own_and_a_nested_prompt(tmp_path):
    source = write_rows(tmp_path / "p.jsonl", [{"q": {"body": "Say"}, "regex": "yes|no"}])
    assert generate(source, tmp_path / "o", "--text-column", "q.body").status == 0
    assert {row["text"] for row in read_rows(tmp_path / "o")} <= {"yes", "no"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["native", "xla"])
def test_a_job_survives_kills_and_a_full_disk(tmp_path, backend):
    source, out, flags = prompts(tmp_path, 64), tmp_path / "out.jsonl", ("--seed", 5, "--backend", backend)
    generate(source, tmp_path / "whole.jsonl", *flags)
    command = sys.executable, "-c", UNLUCKY, out, "generate", MODEL, "--prompts", source, "-o", out, *SAMPLED, *flags
    child = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert child.returncode == -signal.SIGKILL and "the same command resumes" in child.stderr, child.stderr
    assert 0 < generate(source, out, *flags).json["resumed"] < 64
    assert out.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()
