import math
from fractions import Fraction

import jax
import numpy as np
import pytest

from jitney import JitneyError
from jitney.spec import SpecSettings
from jitney.spec.control import Control, Rules

update = jax.jit(Control.updated)


def controls(rounds, **given):
    """One row's controller after each of `rounds`, which are pairs of tokens drafted and accepted, and
    may add whether they were copied."""
    settings, found = SpecSettings(**{"stats_window": 4} | given), []
    control = Control.start(settings, (1,))
    for outcome in rounds:
        control = update(control, Rules.of(settings), np.array([True]), *(np.array([value]) for value in outcome))
        found.append(jax.tree.map(lambda x: np.asarray(x)[0], control))
    return found


def test_depth_follows_the_exact_moving_average():
    accepted = [3] * 5 + np.random.default_rng(0).integers(0, 7, 60).tolist() + [2] * 120 + [0] * 120
    mean, expected = Fraction(accepted[0]), []
    for count in accepted:
        mean = mean * Fraction(4, 5) + Fraction(count, 5)
        expected.append(min(math.ceil(mean) + 1, 6))
    assert [control.depth for control in controls([(6, n) for n in accepted], max_draft=6, min_yield=0)] == expected


def test_depth_starts_at_the_most_and_waits_for_a_proposal():
    assert [control.depth for control in controls([(0, 0), (4, 0), (0, 0), (1, 1)])] == [4, 1, 1, 2]
    assert [control.depth for control in controls([(4, 0), (4, 0)], adaptive=False)] == [4, 4]


def test_rests_double_to_their_limit_and_start_over_after_a_good_window():
    poor, enough = [(4, 1), (4, 1), (4, 0), (4, 0)], [(4, 1), (4, 1), (4, 1), (4, 0)]
    rounds, expected = [], []
    for window, rest in [(poor, 2), (poor, 4), (poor, 5), (poor, 5), (enough, 0), (poor, 2)]:
        rounds += window + [(0, 0)] * rest
        expected += [0, 0, 0, *range(rest, -1, -1)]
    found = controls(rounds, yield_rounds=4, gate_reprobe=2, gate_reprobe_max=5)
    assert [control.rest for control in found] == expected
    assert (found[-1].rounds, found[-1].proposals, found[-1].accepted) == (len(rounds), 24, 13)


def test_copied_drafts_count_but_leave_the_depth_and_the_rest_alone():
    found = controls([(4, 0), (9, 9, True), (1, 1), (9, 0, True), (9, 9, True)], yield_rounds=2, gate_reprobe=5)
    assert [(control.depth, control.rest) for control in found] == [(1, 0), (1, 0), (2, 5), (2, 4), (2, 3)]
    assert (found[-1].proposals, found[-1].drafted, found[-1].accepted) == (5, 32, 19)


def test_it_stops_only_when_a_full_window_is_under_the_least_rate():
    rounds = [(3, 0), (0, 0), (3, 1), (3, 2), (1, 1), (4, 4), (2, 0), (4, 1), (4, 2)]
    assert [control.stopped for control in controls(rounds, min_acceptance_rate=0.5)] == [False] * 8 + [True]
    assert not controls([(4, 0)] * 8)[-1].stopped


def test_settings_are_read_from_text_or_a_mapping():
    expected = SpecSettings(max_draft=6, adaptive=False, min_yield=0.5, throughput_gate=True)
    assert SpecSettings.parse(" max_draft=6, adaptive = 0,min_yield=.5,throughput_gate=on,") == (expected, [])
    given = {"max_draft": np.int32(6), "adaptive": False, "min_yield": 0.5, "throughput_gate": 1}
    assert SpecSettings.parse(given) == (expected, [])
    with pytest.raises(JitneyError, match="not int"):
        SpecSettings.parse(4)


@pytest.mark.parametrize(
    "entry", ["depth=3", "max_draft=many", "max_draft", "adaptive=2", "min_yield=nan", "stats_window=0", "=3"]
)
def test_a_bad_entry_keeps_the_default_with_a_warning(entry):
    settings, (warning,) = SpecSettings.parse(f"{entry},gate_reprobe=5")
    assert settings == SpecSettings(gate_reprobe=5)
    assert entry.partition("=")[0] in warning


@pytest.mark.parametrize(("given", "clamped"), [(500, 15), (0, 1)])
def test_max_draft_is_clamped(given, clamped):
    settings, (warning,) = SpecSettings.parse({"max_draft": given})
    assert settings.max_draft == clamped
    assert f"max_draft is {clamped}, not {given}" in warning
