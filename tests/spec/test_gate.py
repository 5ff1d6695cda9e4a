import pytest

from jitney.spec import SpecSettings
from jitney.spec.gate import Gate

PROBE = "ddp"


def make_gate():
    return Gate(SpecSettings(gate_reprobe=4, gate_reprobe_max=10))


def run(gate, samples, speed):
    """What each sample did, "d" to draft or "p" not to, when drafting runs at `speed` times plain decoding."""
    done = ""
    for _ in range(samples):
        drafting = gate.drafting
        done += "d" if drafting else "p"
        gate.record(1 / speed if drafting else 1, 8, 8, 8 * drafting)
    return done


@pytest.mark.parametrize(("speed", "winner"), [(1.09, "d"), (1.07, "p"), (0.5, "p")])
def test_the_winner_is_kept_for_longer_and_longer(speed, winner):
    expected = "d" + "".join(PROBE + winner * hold for hold in (4, 8, 10, 10)) + PROBE
    assert run(make_gate(), len(expected), speed) == expected


def test_a_new_winner_starts_from_the_shortest_hold():
    gate = make_gate()
    assert run(gate, 19, 0.9) == "d" + PROBE + "p" * 4 + PROBE + "p" * 8
    assert run(gate, 10, 2) == PROBE + "d" * 4 + PROBE


@pytest.mark.parametrize(("speed", "expected"), [(0.9, "pppp"), (0.95, PROBE + "d"), (1.2, "dddd")])
def test_a_new_turn_probes_again_only_after_a_narrow_loss(speed, expected):
    gate = make_gate()
    run(gate, 4, speed)
    gate.begin_turn()
    assert run(gate, 4, 1.6) == expected


def test_it_quits_as_soon_as_the_average_falls_behind_by_the_margin():
    gate = Gate(SpecSettings())
    run(gate, 4, 1.2)
    # The average goes 1.2, 1.05, 0.945 and then 0.87, which is under 1 / 1.08.
    assert run(gate, 5, 0.7) == "dddpp"


def test_the_first_drafting_sample_and_those_that_compiled_are_not_timed():
    gate = make_gate()
    run(gate, 1, 0.001)
    run(gate, 1, 1.1)
    gate.record(1000, 8, 8, 8, compiled=True)
    assert run(gate, 4, 1.1) == "dpdd"


def test_short_bursts_add_up_to_one_sample():
    gate, done = make_gate(), ""
    for _ in range(13):
        done += "d" if gate.drafting else "p"
        gate.record(1, 3, 6 if gate.drafting else 3, 3 * gate.drafting)
    assert done == "d" * 9 + "p" * 3 + "d"


def test_a_sample_of_sparse_drafts_lasts_until_eight_rounds_have_had_one():
    gate, done = make_gate(), ""
    for _ in range(14):
        done += "d" if gate.drafting else "p"
        gate.record(1, 8, 12 if gate.drafting else 8, 2 * gate.drafting)
    assert done == "d" * 12 + "pd"


def test_a_sample_without_drafts_counts_as_plain():
    gate = make_gate()
    gate.record(0.1, 8, 8, 0)
    # Plain decoding now seems far quicker than it will in the probe, and still outruns drafting on average.
    assert run(gate, 5, 2) == "d" + PROBE + "p"
