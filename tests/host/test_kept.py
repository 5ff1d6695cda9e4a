"""What a run keeps for the next: weights and compiled programs."""

import json
import os
import shutil
from dataclasses import dataclass

import jax
import numpy as np
import pytest

import jitney
from jitney.engine.device import programs
from jitney.engine.device.placement import Placement
from jitney.model import tree
from jitney.model.kept import store
from jitney.model.kept.plain import NotPlain, from_plain, to_plain
from jitney.model.loading import read_config
from support.backends import needs_native
from support.data import TINY


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JITNEY_CACHE_DIR", str(tmp_path / "kept"))
    monkeypatch.setenv("JITNEY_CACHE_GB", "1")
    monkeypatch.setattr(store, "SETTLING_NS", 0)
    monkeypatch.setattr(store, "_code", lambda: "this code")
    return tmp_path / "kept"


def refuse(*_, **__):
    raise AssertionError("this was to be kept")


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


@pytest.mark.parametrize("name", ["llama/model.gguf", "qwen3moe/hf"])
def test_weights_are_packed_once(name, folder, monkeypatch):
    first = jitney.load(TINY / name)
    monkeypatch.setattr(tree, "build", refuse)
    monkeypatch.setattr(tree, "weight_shapes", refuse)
    second = jitney.load(TINY / name)
    assert_same(second.weights, first.weights)
    assert all(leaf.ctypes.data % 64 == 0 for leaf in jax.tree.leaves(second.weights))
    second.weights["output_norm"]["scale"][...] = 0
    assert_same(jitney.load(TINY / name).weights, first.weights)


def test_a_file_that_changes_but_keeps_its_size_and_date_is_read_again(folder, tmp_path, monkeypatch):
    path = shutil.copyfile(TINY / "llama" / "model.gguf", tmp_path / "model.gguf")
    before, status = jitney.load(path), path.stat()
    with path.open("r+b") as file:
        file.seek(-256, os.SEEK_END)
        file.write(bytes(256))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = jitney.load(path)
    assert not all(map(np.array_equal, jax.tree.leaves(after.weights), jax.tree.leaves(before.weights)))
    monkeypatch.delenv("JITNEY_CACHE_DIR")
    assert_same(after.weights, jitney.load(path).weights)


def test_a_file_that_has_only_just_changed_is_no_key(folder, tmp_path):
    (file := tmp_path / "new").touch()
    assert store.remembered(store.versions([file], file.stat().st_ctime_ns - 1), lambda: 1) == 1
    assert not folder.exists()


def test_other_code_keeps_other_values(folder, monkeypatch):
    assert [store.remembered("key", lambda value=value: value) for value in (1, 2)] == [1, 1]
    monkeypatch.setattr(store, "_code", lambda: "other code")
    assert store.remembered("key", lambda: 3) == 3


@pytest.mark.parametrize("damage", [lambda data: data[:-64], lambda _: b"", lambda data: b"\xff" + data])
def test_a_damaged_file_is_made_again(damage, folder):
    store.remembered("key", lambda: np.arange(100))
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert store.remembered("key", lambda: "again") == store.remembered("key", refuse) == "again"


def test_the_folder_is_bounded_and_loses_what_was_used_longest_ago(folder, monkeypatch):
    monkeypatch.setenv("JITNEY_CACHE_GB", "2.5e-6")
    folder.mkdir()
    (folder / "notes.txt").touch()
    for age, key in enumerate("ab"):
        store.remembered(key, lambda: np.zeros(1000, np.uint8))
        os.utime(store._path(key), (age, age))
    store.remembered("a", refuse)
    store.remembered("c", lambda: np.zeros(1000, np.uint8))
    store.remembered("too large", lambda: np.zeros(3000, np.uint8))
    assert set(folder.iterdir()) == {store._path("a"), store._path("c"), folder / "notes.txt"}
    monkeypatch.setenv("JITNEY_CACHE_GB", "lots")
    with pytest.raises(jitney.JitneyError, match="JITNEY_CACHE_GB is 'lots'"):
        store.remembered("a", refuse)


def test_only_jitney_s_own_records_are_written_and_read():
    @dataclass
    class Foreign:
        pass

    for value in (Foreign(), Foreign, refuse):
        with pytest.raises(NotPlain):
            to_plain(value, [])
    with pytest.raises(NotPlain):
        from_plain(["record", "jitney.model.kept.store", "Path", ["dict"]], [])


@pytest.mark.exhaustive
@pytest.mark.parametrize("path", sorted(TINY.glob("*/model.gguf")), ids=lambda path: path.parent.name)
def test_every_configuration_is_a_whole_key(path):
    config = read_config(path)
    assert from_plain(json.loads(json.dumps(to_plain(config, []))), []) == config


@needs_native
@pytest.mark.parametrize("draft", [None, pytest.param("suffix", marks=pytest.mark.exhaustive)])
def test_programs_are_traced_once_and_give_the_same_bits(draft, folder, monkeypatch):
    model = jitney.load(TINY / "llama" / "model.gguf")

    def run(**settings):
        programs._entry.cache_clear()
        session = jitney.Session(model, draft=draft)
        turn = session.generate([5, 6, 7], max_tokens=4, ignore_eos=True, logprobs=True, **settings)
        return turn.tokens, turn.token_logprobs

    with monkeypatch.context() as patch:
        patch.delenv("JITNEY_CACHE_DIR")
        run()
        jax.clear_caches()
        expected = run()  # from JAX's cache, whose programs cannot be serialized again
    assert run() == expected
    with monkeypatch.context() as patch:
        patch.setattr(Placement, "lower", refuse)
        assert run() == expected
        with pytest.raises(AssertionError, match="to be kept"):
            run(top_logprobs=1)
    assert run(top_logprobs=1) == expected  # traced from what a kept program returned
    programs._entry.cache_clear()
