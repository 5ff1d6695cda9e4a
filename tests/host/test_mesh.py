"""Meshes of the four virtual devices, and of two processes, against one device."""

import json
import math
import os
import re
import socket
import subprocess
import sys
from functools import cache
from unittest import mock

import jax
import numpy as np
import pytest

from jitney import ComputeError, JitneyError, Session, Span, load, score
from jitney.engine.cache import copies
from jitney.engine.device import guard, transfer
from jitney.engine.device.mesh import MeshPlacement, place_on_mesh
from jitney.engine.device.runner import Runner
from jitney.model.weights.pack import pack
from support.cli import jitney
from support.data import TINY
from support.programs import PROGRAMS, inputs_of, quick_jit
from support.sessions import cache_of, ids
from support.tensors import random_tensor

TOLERANCE = 1e-4
BOTH = "data=2,model=2"
LLAMA = TINY / "llama" / "model.gguf"


@pytest.fixture
def unguarded(monkeypatch):
    monkeypatch.setattr(guard, "judge", lambda *_: None)


@cache
def tiny(name="llama", dtype=None):
    return load(TINY / name / "model.gguf", dtype=dtype)


def tokens_of(name):
    return json.loads((TINY / name / "tokens.json").read_text())


def spans_of(name):
    """Three rows, which no data axis divides. The second shares the first one's pages, from another replica."""
    tokens = tokens_of(name)
    return [Span(tokens[:90], 40), Span(tokens[:37] + tokens[50:70], 37), Span(tokens[5:22])]


@pytest.mark.parametrize("mesh", ["data=4,model=1", "data=1,model=4", BOTH])
def test_scores_match_one_device(mesh, unguarded):
    session = Session(tiny(), mesh=mesh)
    found, expected = (each.score_many(spans_of("llama"), batch_size=3) for each in (session, Session(tiny())))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.token_logprobs, theirs.token_logprobs, rtol=0, atol=TOLERANCE)
        assert ours.best.tolist() == theirs.best.tolist()
    assert (session.route.device, session.route.backend) == (f"cpu mesh {mesh}", "xla")


@pytest.mark.parametrize(("name", "dtype"), [("gpt2", "float32"), ("qwen3moe", None), ("qwen35", "float32")])
@pytest.mark.exhaustive
def test_other_kinds_of_layer_match_transformers(name, dtype, unguarded):
    tokens, lengths = tokens_of(name), (60, 9)
    expected = np.load(TINY / name / "logprobs.npy")[np.arange(59), tokens[1:60]]
    found = Session(tiny(name, dtype), mesh=BOTH).score_many([tokens[:length] for length in lengths])
    for scores, length in zip(found, lengths, strict=True):
        np.testing.assert_allclose(scores.token_logprobs, expected[: length - 1], rtol=0, atol=TOLERANCE)


def test_sampled_generation_matches_one_device(unguarded):
    prompts, settings = [span.tokens for span in spans_of("llama")], {"temperature": 0.9, "top_p": 0.9, "seed": 5}
    sessions = Session(tiny(), precision="exact", mesh=BOTH), Session(tiny(), precision="exact")
    found, expected = (each.generate_many(prompts, max_tokens=12, logprobs=True, **settings) for each in sessions)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.tokens == theirs.tokens
        np.testing.assert_allclose(ours.token_logprobs, theirs.token_logprobs, rtol=0, atol=TOLERANCE)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gemma3", "qwen35"])
def test_sequences_move_between_replicas_with_all_their_state(name, unguarded):
    """Rows shift as turns end, and the later prompts start like the first, which another replica holds."""
    prompts = [ids(40), ids(21, seed=1), *([*ids(40), *ids(5, seed)] for seed in (2, 3, 4))]

    def turns(session):
        with session.batch(4) as batch:
            jobs = [
                batch.submit(p, max_tokens=3 + 9 * n, ignore_eos=True, logprobs=True) for n, p in enumerate(prompts)
            ]
            while batch:
                batch.step()
        return [job.turn for job in jobs]

    found, expected = (turns(Session(tiny(name), precision="exact", mesh=mesh)) for mesh in ("data=2", None))
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.tokens, ours.reused) == (theirs.tokens, theirs.reused)
        np.testing.assert_allclose(ours.token_logprobs, theirs.token_logprobs, rtol=0, atol=TOLERANCE)


def test_each_replica_holds_only_its_own_rows(unguarded):
    session = Session(tiny(), precision="exact", mesh="data=4")
    with session.batch(8) as batch:
        for seed in range(8):
            batch.submit(ids(9, seed), max_tokens=240, ignore_eos=True)  # 16 pages each
        batch.step()
        cache = cache_of(session)
        assert cache.pages.used == 8 * 16 and cache.pages.capacity == 2 * 16
        assert bytes_by_device(cache.arrays) == [sum(x.nbytes for x in jax.tree.leaves(cache.arrays)) // 4] * 4


@pytest.mark.parametrize("name", ["llama", pytest.param("qwen3moe", marks=pytest.mark.exhaustive)])
def test_a_lazy_model_is_never_in_memory_beyond_one_matrix(name, monkeypatch):
    """That includes the guard, whose reference multiplies from the file."""
    model, tokens, held = load(TINY / name / "model.gguf", lazy=True), tokens_of(name), []
    assert all(leaf.ndim <= 2 and leaf.size < 1000 for leaf in jax.tree.leaves(model.weights))

    def spy(tensors, **options):
        held.append(len(tensors))
        return pack(tensors, **options)

    monkeypatch.setattr(transfer, "pack", spy)
    monkeypatch.setattr("jitney.engine.device.placement.pack", None)
    monkeypatch.setitem(guard.THRESHOLDS, "exact", TOLERANCE)
    found = Session(model, mesh=BOTH).score(tokens[:60]).token_logprobs
    expected = np.load(TINY / name / "logprobs.npy")[np.arange(59), tokens[1:60]]
    np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCE)
    assert set(held) == {1}


def test_a_lazy_model_serves_on_one_cpu_too_but_not_outside_a_session():
    model = load(LLAMA, lazy=True)
    assert Session(model).score(ids(9)).logprob == Session(tiny()).score(ids(9)).logprob
    with pytest.raises(JitneyError, match="load without lazy"):
        model.module().apply({"params": model.weights}, np.array([[3, 4]]))
    with pytest.raises(JitneyError, match="cannot be combined with dtype"):
        load(LLAMA, lazy=True, dtype="float32")


def bytes_by_device(tree):
    held = dict.fromkeys(jax.devices(), 0)
    for leaf in jax.tree.leaves(tree):
        for shard in leaf.addressable_shards:
            held[shard.device] += shard.data.nbytes
    return list(held.values())


@pytest.mark.parametrize(
    ("mesh", "pieces", "whole"),
    [
        ("data=4", 1, ()),
        (BOTH, 2, ()),
        ("model=4", 4, ("attn_k", "attn_v", "ffn_gate", "ffn_up")),  # 32 and 96 rows are not four times some panels
    ],
)
def test_each_device_holds_its_share_of_the_weights(mesh, pieces, whole):
    weights, expected = tiny().weights, 0
    for path, leaf in jax.tree.leaves_with_path(weights):
        name = jax.tree_util.keystr(path)
        expected += leaf.nbytes // (pieces if "kernel" in name and not any(part in name for part in whole) else 1)
    assert bytes_by_device(place_on_mesh(mesh, "auto", "auto", None).put(weights)) == [expected] * 4


@pytest.mark.parametrize(
    ("module", "types", "shape", "cut"),
    [
        ("ffn_down", ("Q4_K", "Q6_K"), (24, 512), "columns"),
        ("ffn_down", ("Q8_0", "Q4_K"), (32, 256), "rows"),  # one block of 256 columns
        ("ffn_down", ("Q5_0", "Q5_0"), (24, 96), None),
        ("ffn_down", ("BF16", "BF16"), (24, 6), None),
        ("ffn_up", ("Q5_1", "IQ4_NL"), (64, 64), "rows"),
    ],
)
def test_quantized_matrices_are_divided_between_blocks_or_not_at_all(module, types, shape, cut):
    placement, tensors = place_on_mesh(BOTH, "auto", "auto", None), [random_tensor(kind, shape) for kind in types]
    weight, ops = placement.put_matrix(pack(tensors), module).at(np.int32(1)), placement.ops("exact")
    assert weight.cut == cut
    x = np.random.default_rng(0).standard_normal((3, 2, shape[1]), np.float32)
    found = quick_jit(ops.linear)(x, weight, np.ones((3, 2), bool))
    np.testing.assert_allclose(found, x @ tensors[1].dense().astype(np.float64).T, rtol=0, atol=TOLERANCE)


def exchanged(compiled):
    """The type and the number of values of each array that a collective returns."""
    collective = r"= (.*?) (?:all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)[-a-z]*\("
    shapes = re.findall(r"(\w+)\[([\d,]*)\]", " ".join(re.findall(collective, compiled.as_text())))
    return [(kind, math.prod(map(int, re.findall(r"\d+", sizes)))) for kind, sizes in shapes]


@pytest.mark.parametrize(("program", "dtype"), [("decode", None), ("score", "float32")])
def test_neither_weights_nor_the_cache_cross_between_devices(program, dtype):
    model, placement = tiny(dtype=dtype), place_on_mesh(BOTH, "auto", "auto", None)
    runner = Runner(model.network(), placement.put(model.weights), placement, "exact")
    runner.cache.open([], 2**15)
    inputs, options = inputs_of(program, rows=4, tokens=2)
    compiled = runner.compile(PROGRAMS[program], [runner.cache.open([], 8)], 4, *inputs, **options)

    moved, smallest_matrix = exchanged(compiled), 32 * 64
    assert 0 < max(size for _, size in moved) < smallest_matrix
    cache, memory = runner.cache.arrays, compiled.memory_analysis()
    share = cache.keys["attention"].nbytes // 2  # a quarter of the keys and a quarter of the values
    assert bytes_by_device(cache) == [share] * 4
    assert memory.alias_size_in_bytes >= share > 8 * memory.temp_size_in_bytes
    pages = np.zeros(1, np.int32)
    copying = runner.programs.compile(copies.read_pages, cache, pages, pools=("attention",))
    contents = copying(cache, pages)
    for each in (copying, runner.programs.compile(copies.write_pages, cache, pages, contents)):
        assert all(size <= contents.keys["attention"].size for _, size in exchanged(each))


def test_a_failing_mesh_stops_with_the_reason(monkeypatch):
    monkeypatch.setitem(guard.THRESHOLDS, "exact", -1)
    session = Session(tiny(), mesh="model=2")
    with pytest.raises(ComputeError, match=r"cpu mesh data=1,model=2 failed: .* differ from the CPU's by \S+e-0[5-9]"):
        session.score([1, 2, 3])
    assert session.route.device == "cpu mesh data=1,model=2"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": "data=4,model=2"}, "has 8 devices, and JAX finds 4"),
        ({"mesh": BOTH, "backend": "native"}, "needs the xla or the pallas back end"),
        ({"mesh": BOTH, "device": "tpu"}, "no tpu device"),
        *[({"mesh": mesh}, "as in 'data=4,model=2'") for mesh in ("", "4", "data=0", "rows=2", "data=2,data=2", 4)],
    ],
)
def test_impossible_meshes_are_refused(options, message):
    with pytest.raises(JitneyError, match=message):
        Session(tiny(), **options)


def test_generation_across_processes_is_refused(monkeypatch):
    monkeypatch.setattr(MeshPlacement, "processes", 2)
    with pytest.raises(JitneyError, match="can score, but not generate"):
        Session(tiny(), mesh=BOTH).generate([1, 2, 3])


@pytest.fixture
def rows(tmp_path):
    texts = ["The river rose in the night. " * times for times in (4, 1, 2, 3)]
    (tmp_path / "rows.jsonl").write_text("".join(f"{json.dumps({'text': text})}\n" for text in texts))
    return tmp_path / "rows.jsonl"


@pytest.mark.parametrize(
    "verb",
    [
        "generate --prompt a",
        "perplexity ROWS --join x",
        "compare MODEL --text ROWS --join x",
        "check",
        "bench",
        "serve",
        "chat",
    ],
)
def test_every_verb_takes_a_mesh_and_leaves_the_weights_in_their_file(verb, rows, monkeypatch):
    """The mesh is too large, so that nothing has to be compiled."""
    name, *rest = ({"ROWS": rows, "MODEL": LLAMA}.get(word, word) for word in verb.split())
    monkeypatch.setattr("jitney.model.tree.pack", None)
    assert "has 8 devices, and JAX finds 4" in jitney(name, LLAMA, *rest, "--mesh", "data=8").refusal


def test_a_perplexity_on_a_mesh_is_that_of_one_device_and_reproduces_there(rows, unguarded):
    found, expected = (
        jitney("perplexity", LLAMA, rows, "--join", " ", "-c", "32", "--json", *flags)
        for flags in (["--mesh", BOTH], [])
    )
    assert found.json["receipt"]["environment"]["device"] == f"cpu mesh {BOTH}"
    assert found.json["perplexity"] == pytest.approx(expected.json["perplexity"], rel=TOLERANCE)
    rows.with_name("result.json").write_text(json.dumps(found.json))
    assert jitney("reproduce", rows.with_name("result.json"), "--json").json["identical"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--mesh", BOTH, "--hosts", "127.0.0.1:7000,2/2"], "counted from 0"),
        (["--hosts", "auto"], "needs --mesh"),
        (["--mesh", BOTH, "--engine", "ray"], "takes no --mesh"),
        (["--mesh", BOTH, "--hosts", "auto"], "no cluster. Outside Slurm and TPU slices"),
    ],
)
def test_hosts_that_cannot_be_joined_are_refused(flags, message, rows):
    with mock.patch("jax.distributed.initialize", side_effect=ValueError("no cluster.")):
        assert message in jitney("score", LLAMA, rows, "-o", rows.with_name("out"), *flags).refusal


@pytest.mark.exhaustive
def test_two_processes_match_one_device_and_only_the_first_writes(rows):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_COORDINATOR_BIND_ADDRESS": address}
    environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"

    def start(index):
        flags = ["-o", rows.with_name(f"out{index}"), "--mesh", BOTH, "--hosts", f"{address},{index}/2", "-b", "4"]
        command = [sys.executable, "-m", "jitney", "score", LLAMA, rows, *flags, "--token-logprobs", "--json"]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    processes = [start(0), start(1)]
    try:
        first, second = (process.communicate(timeout=300)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert json.loads(first)["route"]["device"] == f"cpu mesh {BOTH}"
    assert not second and not list(rows.parent.glob("out1*"))
    found = map(json.loads, rows.with_name("out0").read_text().splitlines())
    for ours, theirs in zip(found, score(tiny(), rows, token_logprobs=True), strict=True):
        np.testing.assert_allclose(ours["token_logprobs"], theirs["token_logprobs"], rtol=0, atol=TOLERANCE)
