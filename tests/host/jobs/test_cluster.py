"""`--engine ray`. The quick tests run its two stages in this process, and the exhaustive ones start Ray."""

import itertools
import json
import os
import random
import signal
import sys
import time
from contextlib import nullcontext, suppress
from types import SimpleNamespace
from unittest import mock

import pytest

import jitney as api
from jitney.jobs import cluster, deaths, ray_start
from jitney.jobs.cluster import RayExecutor
from jitney.jobs.source import JobInput
from jitney.scoring.task import ScoringWorker
from support.backends import needs_native
from support.cli import jitney
from support.ray_cluster import started
from support.scoring import MODEL, lasting, mixed_rows, model, outputs, score, tree, write_rows, write_shards

pytestmark = needs_native
RAY = ("--engine", "ray", "--workers", 2)
# The command line, in which one worker is killed with a shard's results in its hands, and later the driver.
KILLED = """
import itertools, os, signal, sys
from pathlib import Path
import jitney.cli
from jitney.jobs import cluster, output

mark, shard, last_block, *command = sys.argv[1:]
append, blocks = output.Output.append, itertools.count(1)

class Mortal:
    def __init__(self, *arguments):
        self.work = cluster._ChunkWorker(*arguments)  # in the worker's process, where it is not replaced

    def __call__(self, batch):
        result = self.work(batch)
        if shard.encode() in batch["parcel"][0] and not Path(mark).exists():
            Path(mark).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return result

def append_until_killed(*arguments, **options):
    append(*arguments, **options)
    if next(blocks) == int(last_block):
        os.kill(os.getpid(), signal.SIGKILL)

cluster._ChunkWorker, output.Output.append = Mortal, append_until_killed
jitney.cli.main(command)
"""
# A pipeline of the user's own, and then the command line. They share a cluster, since starting one is slow.
OWN_PIPELINE = """
import contextlib, json, sys, jitney, jitney.cli
from pathlib import Path
from jitney.jobs import cluster

model, rows, *command = sys.argv[1:]
with cluster.joined_cluster() as ray:
    dataset = ray.data.from_items(json.loads(Path(rows).read_text()), override_num_blocks=2)
    scored = dataset.map_batches(jitney.BatchScorer, fn_constructor_args=[model], concurrency=1)
    with contextlib.redirect_stdout(sys.stderr):
        Path(rows).write_text(json.dumps(scored.take_all()))
    cluster.joined_cluster = lambda: contextlib.nullcontext(ray)
    sys.exit(jitney.cli.main(command))
"""


class Death(BaseException):
    """Ends a pretended process of Ray's."""


@pytest.fixture
def two_workers(monkeypatch):
    """Ray's part is played by a loop that gives small chunks to two workers in turn, and retries after a death."""

    def retried(work):
        for _ in range(10):
            with suppress(Death):
                return work()
        pytest.fail("it would be tried for ever")

    def pipeline(self, ray, task, earlier, shares):
        workers = itertools.cycle([cluster._ChunkWorker(task, earlier, None) for _ in range(2)])
        items = ({"share": [item["share"]]} for item in cluster._items(shares))
        parcels = (parcel for item in items for parcel in retried(lambda item=item: [*cluster._read(item, 3, 2**14)]))
        results = (retried(lambda parcel=parcel: next(workers)(parcel)) for parcel in parcels)
        return SimpleNamespace(iter_batches=lambda **_: results)

    ray, notes = SimpleNamespace(exceptions=SimpleNamespace(RayError=())), {}
    monkeypatch.setattr(cluster, "joined_cluster", lambda: nullcontext(ray))
    monkeypatch.setattr(RayExecutor, "_pipeline", pipeline)
    monkeypatch.setattr(deaths, "_note", lambda work: (work, notes.get, notes.__setitem__, notes.pop))


def test_one_file_is_split_between_workers_and_a_bad_row_loses_nothing(tmp_path, two_workers):
    rows = [row | {"prompt": "unseen"} for row in mixed_rows(11)]
    source, out = write_rows(tmp_path / "rows.jsonl", [*rows[:7], "{", *rows[8:]]), tmp_path / "ray.jsonl"
    refusal = score(source, out, *RAY).refusal
    assert "rows.jsonl, line 8" in refusal and refusal.count("the model does not see: only 'text'") == 1
    spread, local = score(write_rows(source, rows), out, *RAY).json, score(source, tmp_path / "local.jsonl").json
    assert (spread["resumed"], spread["timings"]["loads"], lasting(spread)) == (7, 2, lasting(local))
    assert out.read_bytes() == (tmp_path / "local.jsonl").read_bytes()
    assert "absent.gguf" in score(source, tmp_path / "none.jsonl", *RAY, model=tmp_path / "absent.gguf").refusal


@pytest.mark.parametrize(
    ("owner", "method", "work"),
    [(ScoringWorker, "blocks", "working on {}, line 1 to line 3"), (JobInput, "surveyed", "reading {}")],
)
def test_a_shard_that_kills_every_worker_is_named_and_ends_the_job(tmp_path, two_workers, owner, method, work):
    corpus, out, sound = write_shards(tmp_path / "corpus", 2), tmp_path / "out", getattr(owner, method)
    lives = iter([False] * 5)

    def mortal(self, *arguments):
        name = arguments[-1] if arguments else self.name
        if name == "001.jsonl.zst" and not next(lives, True):
            raise Death
        return sound(self, *arguments)

    with mock.patch.object(owner, method, mortal):
        ended = score(corpus, f"{out}/", *RAY)
        assert (ended.status, list(outputs(out))) == (1, ["000.jsonl"])
        assert f"3 of Ray's workers in turn have died while {work.format(corpus / '001.jsonl.zst')}. " in ended.err
        resumed = score(corpus, out, *RAY).json  # in spite of two more deaths
    assert (resumed["resumed"], resumed["rows"]) == (5, 10)


def test_sampled_prompts_do_not_depend_on_their_worker(tmp_path, two_workers):
    source = write_rows(tmp_path / "p.jsonl", [{"prompt": f"Number {number} is"} for number in range(7)])
    command = "generate", MODEL, "--prompts", source, "--samples", 2, "--batch-size", 4, "--temp", 1, "-n", 6
    seed = jitney(*command, "-o", tmp_path / "ray.jsonl", "--json", *RAY).json["seed"]
    assert jitney(*command, "--seed", seed).out == (tmp_path / "ray.jsonl").read_text()


@pytest.mark.parametrize(
    ("executor", "nodes", "expected"),
    [
        (RayExecutor(), [{}, {"CPU": 8}, {"CPU": 16}], (2, 8, {"num_cpus": 8})),
        (RayExecutor(5), [{"CPU": 8}, {"CPU": 8}], (5, 2, {"num_cpus": 2})),
        (RayExecutor(3), [{"CPU": 2}], (3, 1, {"num_cpus": 0.66})),
        (RayExecutor(), [{"CPU": 4}, {"CPU": 8, "GPU": 4}], (4, None, {"num_cpus": 0.5, "num_gpus": 1})),
        (RayExecutor(device="cpu"), [{"CPU": 8, "GPU": 4}], (1, 8, {"num_cpus": 8})),
    ],
)
def test_a_worker_gets_a_device_or_a_share_of_a_machine(executor, nodes, expected):
    assert executor.share_out(nodes) == expected


def test_workers_that_would_wait_for_ever_are_refused():
    with pytest.raises(api.JitneyError, match="the Ray cluster has 1"):
        RayExecutor(2).share_out([{"CPU": 8, "GPU": 1}])


def test_ray_is_confined_before_it_is_imported(tmp_path):
    source = write_rows(tmp_path / "rows.jsonl", mixed_rows(1))
    with mock.patch.dict(os.environ, RAY_ADDRESS="", RAY_TMPDIR=str(tmp_path)), mock.patch.dict(sys.modules, ray=None):
        assert "jitney[ray]" in score(source, tmp_path / "out.jsonl", *RAY).refusal
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"


def test_a_start_that_times_out_is_tried_again_and_then_explained(monkeypatch):
    late = Exception("The current node timed out during startup.")
    monkeypatch.setattr(ray_start, "mock", SimpleNamespace(patch=lambda _: nullcontext()))
    ray = mock.Mock(**{"init.side_effect": [late, None]})
    ray_start._start(ray, "local")
    assert ray.init.call_count == 2
    with pytest.raises(api.JitneyError, match="Ray did not start in 3 tries"):
        ray_start._start(mock.Mock(**{"init.side_effect": late}), "local")


@pytest.mark.exhaustive
def test_forty_shards_survive_a_killed_worker_and_driver_and_a_batch_scorer_runs_beside_them(tmp_path):
    corpus, draw, out = write_shards(tmp_path / "corpus", 40), random.Random(0), tmp_path / "ray"
    (corpus / "cut.jsonl.zst").write_bytes((corpus / "009.jsonl.zst").read_bytes()[:-9])
    local = score(corpus, f"{tmp_path}/local/", "--keep-going")
    command = "score", MODEL, corpus, "-o", f"{out}/", "--json", "--batch-size", 4, "--keep-going", *RAY

    fatal_shard, last_block = f"{3 * draw.randint(1, 4):03}.jsonl", draw.randint(15, 25)
    with started("-c", KILLED, tmp_path / "death", fatal_shard, last_block, *command) as program:
        while not (tmp_path / "death").exists():
            assert program.poll() is None, program.result()
            time.sleep(0.05)
        assert {"127.0.0.1", "::1", "::ffff:127.0.0.1"} >= program.addresses() != set()
        assert program.family("gcs_server") and not program.family("dashboard.py")
        status, printed, errors = program.result()
    assert (status, printed) == (-signal.SIGKILL, "") and "(raylet)" in errors, errors
    assert fatal_shard in outputs(out) and len(outputs(out)) == last_block - 1

    rows = [{"label": index, "text": row["text"]} for index, row in enumerate(mixed_rows(30)[::5])]
    (own := tmp_path / "own.json").write_text(json.dumps(rows))
    with started("-c", OWN_PIPELINE, MODEL, own, *command) as program:
        status, printed, errors = program.result()
    assert status == local.status == 1 and "cut.jsonl.zst" in errors, errors
    summary = json.loads(printed)
    assert summary["resumed"] == 5 * last_block and summary["timings"]["loads"] <= 2
    assert (lasting(summary), tree(out)) == (lasting(json.loads(local.out)), tree(tmp_path / "local"))
    found = sorted(json.loads(own.read_text()), key=lambda row: row["label"])
    assert [row["logprob"] for row in found] == [row["logprob"] for row in api.score(model(), rows, batch_size=4)]
