"""The one batcher under every scoring verb."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
from gguf import GGMLQuantizationType
from scipy import special

from jitney import JitneyError, Session, Span
from jitney.decode.scoring import teacher_force
from jitney.engine.cache.manager import CacheManager
from jitney.engine.device.placement import Placement
from jitney.engine.device.runner import Runner
from jitney.engine.scoring import budget
from jitney.engine.scoring.budget import BatchLayout
from jitney.model.files.checkpoint import Tensor
from jitney.model.ops.xla import XlaOps
from jitney.model.state import PoolSpec, State, StateSpec
from jitney.model.weights.unread import Unread
from support.backends import needs_native
from support.data import every_model, tiny_folder
from support.sessions import ids, session_of, tiny

GB = 10**9


@pytest.fixture
def batches(monkeypatch):
    """Of each forward, the program, the shape of its tokens and how many are real."""
    found, run = [], Runner.run

    def noting(self, program, sequences, rows, tokens, counts, *rest, **options):
        found.append((program.__name__, tokens.shape, int(counts.sum())))
        return run(self, program, sequences, rows, tokens, counts, *rest, **options)

    monkeypatch.setattr(Runner, "run", noting)
    return found


def gpu_with(memory, *matrices, backend="xla", draft=None):
    """An engine with Llama 3 8B's sizes."""
    device = SimpleNamespace(platform="gpu", compute_capability="9.0", memory_stats=lambda: {"bytes_limit": memory})
    return SimpleNamespace(
        placement=Placement(device, backend, 1),
        network=SimpleNamespace(state_spec=StateSpec((PoolSpec("attention", 32, 8, 128, 128),))),
        model=SimpleNamespace(config=SimpleNamespace(width=4096)),
        weights=[SimpleNamespace(nbytes=16 * GB), *matrices],
        draft=draft,
    )


def test_the_token_budget_follows_the_devices_memory():
    assert [budget.token_budget(gpu_with(size * GB)) for size in (16, 20, 24, 60)] == [512, 1024, 2048, 8192]
    assert [budget.fitting_rows(gpu_with(size * GB), 2048) for size in (16, 24, 60)] == [1, 2, 16]


def test_the_budget_leaves_room_for_a_draft_model():
    draft = SimpleNamespace(weights=[SimpleNamespace(nbytes=4 * GB)])
    assert [budget.token_budget(gpu_with(24 * GB, draft=each)) for each in (None, draft)] == [2048, 1024]


@pytest.mark.parametrize("shape", [(128256, 4096), (16, 8192, 8192)])
def test_the_budget_leaves_xla_room_to_unpack_a_matrix(shape):
    """A head, or as many experts as are unpacked at once, take 2.1 of the 6.2 GB beside the weights."""
    matrix = Unread.of([Tensor("weight", shape, GGMLQuantizationType.BF16, None)])
    memory = 22.2 * GB + 2 * math.prod(shape)
    assert [budget.token_budget(gpu_with(memory, matrix, backend=name)) for name in ("xla", "pallas")] == [1024, 2048]


@pytest.mark.parametrize(
    ("lengths", "batch_size", "shape"),
    [
        ([2047] * 100, None, (16, 512)),
        (range(20, 2000, 7), None, (128, 64)),
        ([12] * 1000, None, (256, 16)),
        ([12] * 1000, 8, (32, 16)),
        ([12], None, (1, 512)),
        ([30_000], None, (16, 512)),
    ],
)
def test_a_gpus_batches(lengths, batch_size, shape):
    layout = BatchLayout.of(gpu_with(60 * GB), lengths, batch_size)
    assert {layout.shape(count) for count in (1, 5, 100)} == {shape}


@needs_native
def test_packed_rows_fill_one_shape_and_keep_their_bits(batches):
    session, rows = session_of(), [ids(n, n) for n in range(20, 500, 37)]
    found = session.scorer().score([Span(row) for row in rows])
    (shape,), fed = {shape for _, shape, _ in batches}, sum(count for *_, count in batches)
    assert fed == sum(map(len, rows)) - len(rows)
    assert fed > 0.93 * (len(batches) - 1) * shape[0] * (shape[1] - 1)
    for row, scores in list(zip(rows, found, strict=True))[::4]:
        assert scores.token_logprobs.tolist() == session.score(row, on_logits=lambda *_: None).token_logprobs.tolist()


def test_long_and_short_rows_share_a_program(monkeypatch):
    widths, state = set(), CacheManager.state

    def noting(*arguments):
        found = state(*arguments)
        widths.add(found.table.shape[1])
        return found

    monkeypatch.setattr(CacheManager, "state", noting)
    session_of(backend="xla").score_many([ids(700), ids(30, 1), ids(20, 2)], batch_size=1)
    assert widths == {64}


@pytest.mark.parametrize("name", every_model("gemma3"))
def test_rows_that_share_a_batch_match_transformers(name):
    tokens, expected = (
        json.loads((tiny_folder(name) / "tokens.json").read_text()),
        np.load(tiny_folder(name) / "logprobs.npy"),
    )
    spans = [Span(tokens[:end], first) for first, end in ((1, 40), (1, 18), (5, 33), (20, 40), (20, 23), (35, 40))]
    for span, found in zip(spans, session_of(name).score_many(spans), strict=True):
        positions = np.arange(span.first - 1, len(span.tokens) - 1)
        np.testing.assert_allclose(found.token_logprobs, expected[positions, found.tokens], atol=1e-4)


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_a_shared_context_is_fed_once_even_when_its_rows_are_apart(name, batches):
    spans = [Span([*ids(35, seed), choice, 5], 35) for choice in range(4) for seed in range(3)]
    found = session_of(name).score_many(spans, batch_size=4)
    assert sum(count for *_, count in batches) == 3 * 34 + 12 * 2
    assert found[-1].logprob == pytest.approx(session_of(name).score(spans[-1].tokens).token_logprobs[-2:].sum(), 1e-5)


def test_the_next_rows_are_read_and_the_next_batch_sent_before_a_result_is_waited_for(monkeypatch, batches):
    read = Placement.read
    monkeypatch.setattr(Placement, "read", lambda *arguments: (batches.append("wait"), read(*arguments))[1])

    def rows():
        for seed in range(4):
            batches.append("row")
            yield Span(ids(129, seed))
        raise JitneyError("a damaged file")

    blocks = session_of().scorer().blocks(rows(), lambda span: [span], batch_size=1, done=2)
    assert len(next(blocks)) == 2
    order = [event if isinstance(event, str) else "send" for event in batches]
    assert order == ["row", "row", "send", "row", "row", "send", "wait", "wait"]
    with pytest.raises(JitneyError, match="a damaged file"):
        next(blocks)


def test_a_span_is_scored_under_one_set_of_weights():
    model, span = tiny(dtype="float32"), Span(ids(700))
    session, calls = Session(model), iter(range(9))
    halved = model.weights | {"output_norm": {"scale": model.weights["output_norm"]["scale"] / 2}}
    (found,) = session.scorer().score([span], after_batch=lambda _: next(calls) == 1 and session.set_weights(halved))
    assert found.logprob == session.score(span).logprob


def test_groups_of_ids_get_their_probability():
    session, tokens, logits = session_of(), ids(9), []
    session.score(tokens, on_logits=lambda _, row: logits.append(row))
    scorer = session.scorer()
    scorer.groups = np.arange(384) < np.array([[100], [0]])
    expected = np.log(special.softmax(np.array(logits, float), -1)[:, :100].sum(-1))
    (found,) = scorer.score([Span(tokens)])
    np.testing.assert_allclose(found.group_logprobs, np.stack([expected, np.full(8, -np.inf)], 1), atol=1e-5)


def test_nothing_scored_is_not_certainty():
    for nothing in ([5], Span([5, 6], 2)):
        found = session_of().score(nothing)
        assert math.isnan(found.logprob) and not found.is_greedy


def test_teacher_force_takes_one_number_for_all_rows():
    model, tokens = tiny(), np.array([ids(9), ids(9, 1)])

    def scored(*arguments, **options):
        state = State.empty(model.network().state_spec, 2, 16)
        return teacher_force(model.network(), XlaOps(), model.weights, state, *arguments, **options)[0].logprobs

    expected = np.array([session_of().score(row).token_logprobs for row in tokens]) * [0, 0, 0, 0, 1, 1, 1, 0]
    np.testing.assert_allclose(scored(tokens, counts=7, skip=4, head_chunk=3), expected, atol=1e-5)
    with pytest.raises(JitneyError, match=r"skip is int32\[3\].* 2 rows"):
        scored(tokens, skip=np.arange(3))
    with pytest.raises(JitneyError, match=r"\[rows, length\]"):
        scored(tokens[0])
