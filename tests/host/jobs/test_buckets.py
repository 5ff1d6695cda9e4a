"""Jobs from and to an S3 mock."""

import itertools
import random
import shutil

import pytest

from jitney.data import storage
from support.backends import needs_native
from support.bucket import bucket
from support.cli import jitney
from support.scoring import interrupt, lasting, outputs, score, write_shards

pytestmark = needs_native


@pytest.fixture
def s3(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(storage, "PAUSES_S", (0,) * len(storage.PAUSES_S))
    with bucket() as served:
        yield served


def uploaded(s3, tmp_path, shards):
    """The summary of the same job on the disk."""
    s3.fs.put(f"{write_shards(tmp_path / 'in', shards)}/", "bucket/in/", recursive=True)
    return score(tmp_path / "in", f"{tmp_path}/out/").json


def downloaded(s3):
    s3.fault = lambda request: None
    names = (path.removeprefix("bucket/out/") for path in s3.fs.find("bucket/out"))
    return {name: s3.fs.cat_file(f"bucket/out/{name}") for name in names if not name.startswith(".")}


def test_a_job_from_and_to_a_bucket_survives_its_errors_and_the_loss_of_its_machine(s3, tmp_path):
    local, draw, turns = uploaded(s3, tmp_path, 3), random.Random(0), {}

    def fault(request):
        """Every request fails the first time, and every second time after that."""
        if next(turns.setdefault((request.method, request.full_path), itertools.cycle([True, False]))):
            return draw.choice(["500", "503", {"GET": "cut", "PUT": "lost"}.get(request.method, "500")])

    s3.fault = fault
    interrupt("s3://bucket/in", "s3://bucket/out/", blocks=3)
    shutil.rmtree(tmp_path / "cache")
    summary = score("s3://bucket/in", "s3://bucket/out/").json
    assert (summary["resumed"], lasting(summary)) == (5, lasting(local))
    assert s3.faults.keys() == {None, "500", "503", "cut", "lost"}
    assert downloaded(s3) == outputs(tmp_path / "out")


def test_a_lasting_error_is_named_and_the_job_resumes_after_it(s3, tmp_path):
    uploaded(s3, tmp_path, 2)
    places = "s3://bucket/in/*.zst", "s3://bucket/out/"
    s3.fault = lambda request: "403" if request.path == "/bucket/in/001.jsonl.zst" else None
    assert "cannot read s3://bucket/in/001.jsonl.zst: Forbidden" in score(*places).refusal
    s3.fault = lambda request: "500" if (request.method, request.path) == ("PUT", "/bucket/out/001.jsonl") else None
    assert "cannot write s3://bucket/out/001.jsonl" in score(*places).refusal
    assert list(downloaded(s3)) == ["000.jsonl"]
    assert score(*places).json["resumed"] == 10 and downloaded(s3) == outputs(tmp_path / "out")
    assert "another job" in score(*places, "--long", "truncate").refusal
    assert jitney("reproduce", "s3://bucket/out/").status == 0
