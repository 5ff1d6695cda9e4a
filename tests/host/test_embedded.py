import asyncio
import hashlib
import json
import shutil
import tempfile
import threading

import jax
import pytest

import jitney
from jitney import witness
from jitney.embedded import BusyError, EmbeddedBackend, Request, Usage
from jitney.engine.device.runner import Runner
from jitney.model import loading, pinning
from jitney.model.errors import JitneyError
from jitney.model.files import locate
from support.data import TINY, real_model

MODEL = TINY / "llama" / "model.gguf"
MESSAGES = [{"role": "user", "content": "Hi"}]
SHORT = Request(MESSAGES, max_tokens=8, temperature=1)
PATIENCE_S = 120


def complete(backend, request=SHORT, **options):
    return asyncio.run(backend.complete(request, **options))


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def join_workers():
    for thread in threading.enumerate():
        if thread.name == "jitney-embedded":
            thread.join(PATIENCE_S)


class Gate:
    """Stalls the calls of a function from the `first` on, until it is opened."""

    def __init__(self, monkeypatch, owner, name, first=1):
        self.calls, self.reached, self._open = 0, threading.Event(), threading.Event()
        original = getattr(owner, name)

        def stalled(*arguments, **options):
            self.calls += 1
            if self.calls >= first:
                self.reached.set()
                assert self._open.wait(PATIENCE_S)
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, stalled)

    async def arrival(self):
        assert await asyncio.to_thread(self.reached.wait, PATIENCE_S)

    def open(self):
        self._open.set()
        join_workers()


@pytest.fixture(autouse=True)
def default_device(monkeypatch):
    monkeypatch.delenv("JITNEY_EMBEDDED_DEVICE", raising=False)


@pytest.fixture(scope="module")
def backend():
    backend = EmbeddedBackend(MODEL, force_cpu=True)
    complete(backend)
    return backend


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TINY / "llama" / "hf", tmp_path / "model")


def test_the_answer_is_the_sessions_with_the_documented_defaults(monkeypatch):
    assert Request(MESSAGES).max_tokens == 512
    monkeypatch.setattr(jitney.Model, "default_context", 100)  # so that the other tests' programs serve
    turn = jitney.Session(jitney.load(MODEL)).generate(MESSAGES, max_tokens=512, temperature=0.2, seed=42)
    backend = EmbeddedBackend(MODEL)
    answer = complete(backend, MESSAGES)
    assert (answer.content, answer.model, answer.finish_reason) == (turn.text, str(MODEL), turn.finish_reason)
    assert answer.usage == Usage(turn.prompt_tokens, len(turn.tokens), turn.prompt_tokens + len(turn.tokens))
    assert (backend.name, backend.in_process, backend.endpoint, backend.hashes) == ("jitney-embedded", True, None, None)


def test_a_model_without_a_template_gets_chatml(folder):
    (folder / "chat_template.jinja").unlink()
    chatml = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    complete(EmbeddedBackend(folder))
    assert witness.entries()[-1].digest == witness.digest(
        jitney.load_tokenizer(folder).encode(chatml, parse_special=True)
    )


def test_a_second_call_is_busy_at_once_on_any_backend(backend, monkeypatch):
    expected, gate = complete(backend), Gate(monkeypatch, Runner, "run")

    async def overlap():
        first = asyncio.create_task(backend.complete(SHORT))
        await gate.arrival()
        for other in (backend, EmbeddedBackend(MODEL)):
            with pytest.raises(BusyError):
                await other.complete(SHORT)
        gate.open()
        return await first, await backend.complete(SHORT)

    assert asyncio.run(overlap()) == (expected, expected)


def test_a_load_that_times_out_keeps_the_slot_and_is_not_repeated(backend, monkeypatch):
    expected = complete(backend)
    gate, fresh, before = Gate(monkeypatch, loading, "load"), EmbeddedBackend(MODEL), witness.entries()
    with pytest.raises(TimeoutError):
        complete(fresh, timeout=0.01)
    with pytest.raises(BusyError):
        complete(backend)
    gate.open()
    assert witness.entries() == before
    assert (complete(fresh), complete(fresh), gate.calls) == (expected, expected, 1)


@pytest.mark.parametrize("ending", [TimeoutError, asyncio.CancelledError])
def test_giving_up_during_decode_returns_at_once_and_stops_the_worker(backend, monkeypatch, ending):
    expected = complete(backend)  # its prompt is now cached, so every program that follows decodes
    gate = Gate(monkeypatch, Runner, "run", first=2)

    async def give_up():
        task = asyncio.create_task(backend.complete(Request(MESSAGES, max_tokens=400), timeout=10 * PATIENCE_S))
        await gate.arrival()
        if ending is TimeoutError:
            loop = asyncio.get_running_loop()
            monkeypatch.setattr(loop, "time", lambda now=loop.time: now() + 10 * PATIENCE_S)
        else:
            task.cancel()
        with pytest.raises(ending):
            await task
        with pytest.raises(BusyError):
            await backend.complete(SHORT)

    asyncio.run(give_up())
    gate.open()
    assert gate.calls == 2
    assert complete(backend) == expected


def test_a_workers_exception_reaches_the_caller_and_frees_the_slot(backend, monkeypatch):
    expected = complete(backend)
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            complete(backend)
        gate = Gate(patch, Runner, "run")

        async def abandon():
            running = asyncio.create_task(backend.complete(SHORT))
            await gate.arrival()
            running.cancel()

        asyncio.run(abandon())
        gate.open()
    with pytest.raises(JitneyError, match="temperature"):
        complete(backend, Request(MESSAGES, temperature=-1))
    with pytest.raises(JitneyError, match="timeout"):
        complete(backend, timeout=float("nan"))
    assert complete(backend) == expected


def test_a_missing_model_names_its_file_its_repository_and_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(JitneyError, match=r"config\.json of Qwen/Qwen3-0\.6B .*`jitney pull qwen3-0\.6b`"):
        complete(EmbeddedBackend("qwen3-0.6b"))
    with pytest.raises(JitneyError, match=r"smollm2-135m, smollm2-360m"):
        complete(EmbeddedBackend("smollm2", pin=True))


def test_an_absent_device_gives_way_to_the_cpu_and_a_caller_can_force_it(monkeypatch, caplog):
    monkeypatch.setenv("JITNEY_EMBEDDED_DEVICE", "gpu")
    for force_cpu in (True, False):
        backend = EmbeddedBackend(MODEL, force_cpu=force_cpu)
        asyncio.run(backend.load())
        assert (backend.device, "is gpu, but the model runs on the CPU" in caplog.text) == ("cpu", not force_cpu)
    monkeypatch.setenv("JITNEY_EMBEDDED_DEVICE", "cuda")
    with pytest.raises(JitneyError, match="cpu, gpu, tpu, auto"):
        EmbeddedBackend(MODEL)
    EmbeddedBackend(MODEL, force_cpu=True)


def test_nothing_is_placed_on_the_applications_default_device():
    other, before = jax.devices()[1], jax.live_arrays()
    jax.config.update("jax_default_device", other)
    try:
        backend = EmbeddedBackend(MODEL)
        complete(backend)
    finally:
        jax.config.update("jax_default_device", None)
    new = [array for array in jax.live_arrays() if not any(array is old for old in before)]
    assert {device for array in new for device in array.devices()} == {jax.devices()[0]}


def test_a_pinned_model_outlives_its_files(folder, tmp_path, monkeypatch):
    expected, hashes = complete(EmbeddedBackend(folder)), {file.name: sha256(file) for file in folder.iterdir()}
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    backend = EmbeddedBackend(folder, pin=True)
    asyncio.run(backend.load())
    assert list(tmp_path.iterdir()) == [folder]
    with (folder / "model.safetensors").open("r+b") as weights:
        weights.write(bytes(200_000))
    (folder / "tokenizer.json").unlink()
    (folder / "chat_template.jinja").write_text("other")
    assert (complete(backend), backend.hashes) == (expected, hashes)


def test_a_file_swapped_during_the_load_is_neither_run_nor_hashed(backend, tmp_path, monkeypatch):
    path = shutil.copy(MODEL, tmp_path / "model.gguf")
    (tmp_path / "tokenizer.json").write_text("another model's")

    def swapping(copy):
        shutil.copy(TINY / "qwen2" / "model.gguf", path)
        return loading.load(copy)

    monkeypatch.setattr(pinning, "load", swapping)
    pinned = EmbeddedBackend(path, pin=True)
    assert (complete(pinned).content, pinned.hashes) == (complete(backend).content, {"model.gguf": sha256(MODEL)})


def test_files_of_two_versions_are_not_pinned_together(folder, monkeypatch):
    def swapping(source, private, copy=pinning._copy):
        (folder / "tokenizer_config.json").write_text("{}")
        return copy(source, private)

    monkeypatch.setattr(pinning, "_copy", swapping)
    with pytest.raises(JitneyError, match=r"tokenizer_config\.json changed"):
        complete(EmbeddedBackend(folder, pin=True))


def test_a_pinned_loads_refusal_names_the_users_file(folder):
    (folder / "tokenizer_config.json").write_text(json.dumps([]))
    with pytest.raises(JitneyError, match=f"{folder}/tokenizer_config.json does not hold"):
        complete(EmbeddedBackend(folder, pin=True))


def test_smollm2_answers():
    backend = EmbeddedBackend(real_model("smollm2-135m"), pin=True)
    answer = complete(backend, [{"role": "user", "content": "What is the capital of France?"}])
    assert "Paris" in answer.content and answer.finish_reason == "stop"
    assert backend.hashes["model.safetensors"] == sha256(locate.locate("smollm2-135m") / "model.safetensors")
