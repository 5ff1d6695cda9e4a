"""What the rest of a session does when it has a draft."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import jitney
from jitney import JitneyError, Session, Speculation, Trace, witness
from jitney.decode.loop import decode
from jitney.decode.room import check_room
from jitney.engine.device import placement
from jitney.engine.device.runner import Runner
from jitney.engine.generation.bursts import Bursts
from jitney.model.ops.xla import XlaOps
from jitney.model.state import State, pages_for
from jitney.spec import Draft, Drafter, Progress, PromptLookup, SpecSettings, rollback, speculate
from support.backends import needs_native
from support.data import TINY
from support.programs import UNOPTIMIZED, greedy_rows
from support.speculation import PROMPT, blurred, scripted, tiny

pytestmark = needs_native

LONG = {"max_tokens": 90, "ignore_eos": True}
EAGER = "throughput_gate=0,min_yield=0,adaptive=0"


@pytest.fixture(scope="module")
def answer():
    turn = Session(tiny()).generate(PROMPT, max_tokens=200, ignore_eos=True)
    assert turn.speculation is None
    return turn.tokens


def runner_of(session):
    return session._engine.step("fast", lambda runner: runner)


def test_statistics(answer):
    session = Session(tiny(), draft=scripted(answer, [(4, 3), (0, 0), (2, 0), (1, 1)]), spec=f"{EAGER},stats_window=2")
    for _ in range(2):
        counts = session.generate(PROMPT, max_tokens=16, ignore_eos=True).speculation
        assert counts == Speculation(8, 6, 14, 8, 6, 8 / 14, 0.5, False)
    assert session.generate(PROMPT, max_tokens=0).speculation == Speculation(0, 0, 0, 0, 0, 1.0, 1.0, False)


def test_a_chain_ends_with_the_draft_that_takes_its_confidence_too_low():
    least, plain = 0.02, Session(tiny()).generate(PROMPT, **LONG, logprobs=True)
    turn = Session(tiny(), draft=tiny(), spec=f"{EAGER},min_confidence={least}").generate(PROMPT, **LONG)
    # The model drafts for itself, so its confidence is that of the greedy tokens, and every draft is accepted.
    at, depths = 0, []
    while at < 90:
        confidence = np.exp(np.cumsum(plain.token_logprobs[at : at + 4]))
        depths.append(min(1 + (confidence >= least).sum(), 4, 89 - at))
        at += depths[-1] + 1
    assert turn.tokens == plain.tokens and len(set(depths[:-1])) > 1
    assert (turn.speculation.rounds, turn.speculation.drafted) == (len(depths), sum(depths))


def test_a_low_acceptance_rate_stops_speculation_and_says_so(answer):
    session = Session(tiny(), draft=scripted(answer, [(4, 1)]), spec=f"{EAGER},stats_window=2,min_acceptance_rate=0.3")
    turn = session.generate(PROMPT, **LONG)
    assert turn.tokens == answer[:90]
    assert turn.speculation == Speculation(88, 2, 8, 2, 6, 0.25, 0.25, True)
    assert "speculation stopped" in turn.route.notices[-1]


@pytest.fixture
def clocked(monkeypatch):
    """Makes sessions in whose time a plain burst of eight steps takes 1, and a speculative one takes `cost`."""
    run = Runner.run
    monkeypatch.setattr(Bursts, "steps", lambda *_: np.int32(8))

    def make(cost, spec="", **options):
        session, times = Session(tiny(), draft=tiny(), spec=f"gate_reprobe=4,{spec}", **options), []

        def timed(runner, program, *arguments, **keywords):
            times.append(cost if program is speculate else 1)
            return run(runner, program, *arguments, **keywords)

        session.prepare_turn(PROMPT, max_tokens=400)
        monkeypatch.setattr(Runner, "run", timed)
        session._speculator.clock = lambda: sum(times)
        return session

    return make


@pytest.mark.parametrize(("cost", "plain_samples"), [(4, 2), (5, 10)])
def test_the_gate_follows_the_clock_and_the_draft_catches_up(clocked, answer, cost, plain_samples):
    tokens = {4: 3 * 40 + 8 + 4 * 40 + 2 * 40 + 8 + 20, 5: 3 * 40 + 8 + 4 * 8 + 2 * 40 + 8 + 4 * 8}[cost]
    turn = clocked(cost).generate(PROMPT, max_tokens=tokens, ignore_eos=True)
    assert turn.tokens[:200] == answer
    assert turn.speculation.rounds - turn.speculation.drafting_rounds == 8 * plain_samples
    assert turn.speculation.rejected == 0


def test_the_gate_outlives_a_turn(clocked):
    session = clocked(50)
    assert session.generate(PROMPT, max_tokens=128, ignore_eos=True).speculation.drafted == 96
    assert session.generate(PROMPT, max_tokens=16, ignore_eos=True).speculation.drafted == 0


def test_the_gate_leaves_rejection_sampling_alone_unless_asked(clocked):
    options = {"max_tokens": 200, "ignore_eos": True, "temperature": 1, "seed": 0}
    turn = clocked(50).generate(PROMPT, **options)
    assert (turn.speculation.rounds, turn.route.notices) == (40, Session(tiny()).notices)
    turn = clocked(50, "throughput_gate=1").generate(PROMPT, **options)
    assert turn.speculation.rounds > 40
    assert "the same seed may give another text" in turn.route.notices[-1]


def test_after_prepare_turn_no_depth_or_setting_compiles():
    session = Session(tiny(), draft=blurred(tiny()))
    session.prepare_turn(PROMPT, **LONG)
    for prompt, options in ((PROMPT, {}), ([3], {"temperature": 0.7, "top_p": 0.9}), (PROMPT[2:] * 9, {"top_k": 1})):
        assert session.generate(prompt, **LONG, **options).timings.compile_s == 0


def test_both_models_reuse_a_prefix_and_return_their_spare_pages(answer):
    trace = Trace()
    session = Session(tiny(), draft=tiny(), spec=EAGER, trace=trace)
    first = session.generate(PROMPT, stop_tokens=[answer[0]], **LONG)
    second = session.generate(PROMPT + first.tokens, max_tokens=10, ignore_eos=True)
    assert (second.tokens, second.reused, second.speculation.rejected) == (answer[1:11], len(PROMPT), 0)
    assert [event["name"] for event in trace.events if "prefill" in event["name"]] == ["prefill", "draft prefill"]
    assert sum(event["args"].get("accepted", 0) for event in trace.events) == 9
    assert len(witness.entries(session=session.id)) == 2
    runner = runner_of(session)
    assert runner.cache.pages.used == runner.draft.cache.pages.used == pages_for(len(PROMPT) + 10)
    session.forget_prefix()
    assert runner.cache.pages.used == runner.draft.cache.pages.used == 0


def test_a_turn_of_one_token_does_not_prefill_the_draft():
    trace = Trace()
    Session(tiny(), draft=tiny(), spec=EAGER, trace=trace).generate(PROMPT, max_tokens=1)
    assert [event["name"] for event in trace.events] == ["prefill", "decode"]


def test_the_precisions_share_one_copy_of_the_draft():
    engine = Session(tiny(), draft=tiny())._engine
    fast, exact = (engine.step(precision, lambda runner: runner) for precision in ("fast", "exact"))
    assert fast.weights is exact.weights and fast.draft.weights is exact.draft.weights


def test_a_turn_goes_on_unchanged_when_the_caches_are_dropped(monkeypatch):
    monkeypatch.setattr(Bursts, "steps", lambda *_: np.int32(3))
    session, options = Session(tiny(), draft=blurred(tiny())), {"temperature": 1, "seed": 1, **LONG}
    expected = session.generate(PROMPT, **options)
    turn = session.generate(PROMPT, on_token=lambda _: session.set_weights(tiny().weights), **options)
    assert (turn.tokens, turn.speculation) == (expected.tokens, expected.speculation)


def test_a_turn_moves_to_the_cpu_with_its_draft(monkeypatch, answer):
    """A second CPU device stands in for an accelerator, so this also runs the loop on the xla back end.

    The draft rests after two rounds, so that xla's pass for rounds without a draft runs too.
    """
    run, bursts = Runner.run, []

    def failing(runner, program, *arguments, **options):
        if program is speculate:
            bursts.append(runner.ops.name)
            if len(bursts) == 4:
                raise MemoryError
        return run(runner, program, *arguments, **options)

    monkeypatch.setattr(placement, "preferred_device", lambda: jax.local_devices()[1])
    monkeypatch.setattr(Bursts, "steps", lambda *_: np.int32(3))
    monkeypatch.setattr(Runner, "run", failing)
    spec = f"{EAGER},yield_rounds=2,min_yield=15,gate_reprobe=1,gate_reprobe_max=1"
    turn = Session(tiny(), draft=tiny(), spec=spec).generate(PROMPT, max_tokens=44, ignore_eos=True)
    assert bursts == ["xla"] * 4 + ["native"]
    assert (turn.speculation.rounds, turn.speculation.drafting_rounds) == (12, 8)
    assert (turn.tokens, turn.route.device, turn.speculation.rejected) == (answer[:44], "cpu", 0)


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_the_loop_copies_no_cache(name, monkeypatch):
    compile_program, found = Runner.compile, []

    def spy(runner, program, sequences, rows, *inputs, **options):
        compiled = compile_program(runner, program, sequences, rows, *inputs, **options)
        if program is speculate:
            found.append((compiled, jax.tree.leaves([runner.cache.arrays, inputs[0].cache])))
        return compiled

    monkeypatch.setattr(Runner, "compile", spy)
    Session(tiny(name), draft=tiny(name)).prepare_turn(PROMPT, **LONG)
    ((compiled, arrays),) = found
    assert compiled.memory_analysis().alias_size_in_bytes >= sum(array.nbytes for array in arrays)
    for array in arrays:
        made_by = set(re.findall(rf"= \w+\[{','.join(map(str, array.shape))}\]\S* ([\w-]+)\(", compiled.as_text()))
        assert made_by == {"parameter", "get-tuple-element"}


def test_on_xla_a_round_without_a_draft_is_one_token_wide_and_copies_no_cache():
    network, state = tiny().network(), jax.eval_shape(lambda: State.empty(tiny().network().state_spec, 1, 2**15))
    state = replace(state, table=np.zeros((1, 2), np.int32))
    progress = Progress.start(greedy_rows(np.ones((1, 32), np.int32), 1), SpecSettings())
    lowered = speculate.lower(network, XlaOps(), tiny().weights, state, None, PromptLookup(), progress, 1, width=4)
    assert set(re.findall(r"dot_general.* -> tensor<1x(\d+)x384xf32>", lowered.as_text())) == {"1", "5"}
    memory, pool = lowered.compile(UNOPTIMIZED).memory_analysis(), 4 * state.cache.keys["attention"].size
    assert memory.alias_size_in_bytes >= 2 * pool > 16 * memory.temp_size_in_bytes


@pytest.mark.parametrize(("tokens", "positions"), [(64, 16), (17, 64)])
def test_rows_that_would_outgrow_their_arrays_are_refused_and_keep_their_state(tokens, positions):
    state = State.empty(tiny().network().state_spec, 1, positions)
    common = tiny().network(), XlaOps(), tiny().weights, state
    rows = replace(greedy_rows(np.ones((1, tokens), np.int32), 1), limits=np.array([18]))
    message = f"may reach 18 tokens, but rows.tokens holds {tokens} and the state has pages for {positions}"
    with pytest.raises(JitneyError, match=message):
        decode(*common, rows, 17)
    with pytest.raises(JitneyError, match=message):
        speculate(*common, None, PromptLookup(), Progress.start(rows, SpecSettings()), 4, width=4)
    assert not state.cache.keys["attention"].is_deleted()
    check_room(state, rows, 16)


def test_rolling_forward_or_out_of_the_ring_is_refused():
    state = State.empty(tiny("qwen35").network().state_spec, 2, 32, ring=4).advanced(np.array([9, 20]))
    assert rollback(state, np.array([6, 0])).lengths.tolist() == [6, 0]
    for lengths, message in (([9, 21], "from 0 to"), ([-1, 20], "from 0 to"), ([5, 20], "at most 3 tokens")):
        with pytest.raises(JitneyError, match=message):
            rollback(state, np.array(lengths))
    assert state.lengths.tolist() == [9, 20]


def test_a_draft_with_two_pieces_swapped_is_refused(tmp_path):
    shutil.copytree(TINY / "llama" / "hf", tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    definition = json.loads((tmp_path / "tokenizer.json").read_bytes())
    ids = definition["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    with pytest.raises(JitneyError, match=f"draft's tokenizer is not the model's: token {ids['b']} is 'a'"):
        Session(tiny(), draft=replace(tiny(), tokenizer=jitney.load_tokenizer(tmp_path)))


def test_bad_arguments_are_named():
    class Flat(Drafter):
        def propose(self, request, state):
            return Draft(request.lengths, request.depths), state

    class Stateless(Drafter):
        def propose(self, request, state):
            return Draft(request.tokens[:, :4], request.depths)

    with pytest.raises(JitneyError, match="a Draft and the state, not a Draft"):
        Session(tiny(), draft=Stateless()).generate(PROMPT)
    with pytest.raises(JitneyError, match=r"draft is 'small\.gguf'"):
        Session(tiny(), draft="small.gguf")
    with pytest.raises(JitneyError, match="verify is 'greedy'"):
        Session(tiny(), draft="lookup", verify="greedy")
    with pytest.raises(JitneyError, match=r"tokens of shape \(1,\), not \(1, 4\)"):
        Session(tiny(), draft=Flat()).generate(PROMPT)
    assert "unknown spec setting 'depth'" in Session(tiny(), draft="lookup", spec="depth=2").notices[-1]
    assert "no effect without a draft" in Session(tiny(), spec="max_draft=2").notices[-1]


def test_the_drafter_in_the_manual_works(answer):
    manual = (Path(__file__).parents[2] / "docs" / "speculation.md").read_text(encoding="utf-8")
    (example,) = [block for block in re.findall(r"```python\n(.*?)```", manual, re.S) if "(Drafter)" in block]
    names = {"model": tiny(), "corpus": PROMPT + answer}
    exec(example, names)
    turn = names["session"].generate(PROMPT, **LONG)
    assert turn.tokens == answer[:90]
    assert turn.speculation.accepted > 0
