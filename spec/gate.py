"""Decides by the clock whether drafting pays."""

from dataclasses import dataclass

from jitney.spec.settings import SpecSettings

SAMPLE_ROUNDS = 8
_PROBE = (True, True, False)  # whether each sample of a probe drafts


@dataclass
class _Sample:
    seconds: float = 0.0
    rounds: int = 0
    tokens: int = 0
    proposals: int = 0  # the rounds that had a draft


class Gate:
    """Compares tokens per second with and without drafts, for one count of active rows.

    It probes both ways, holds on to the winner for a while, and probes again.
    """

    def __init__(self, settings: SpecSettings) -> None:
        self._settings = settings
        self._speeds: dict[bool, float] = {}  # by whether the sample drafted
        self._sample = _Sample()
        self._warm = False
        self._probe = list(_PROBE)
        self._winner: bool | None = None
        self._hold = self._left = 0

    @property
    def drafting(self) -> bool:
        """Whether the next burst is to draft."""
        return self._probe[0] if self._probe else bool(self._winner)

    def begin_turn(self) -> None:
        """Ends a hold on plain decoding that was won narrowly.

        What drafts yield depends on the text, and within the margin another probe costs next to nothing.
        """
        speeds = self._speeds
        if not self._probe and not self._winner and speeds[False] <= self._settings.min_speedup * speeds[True]:
            self._probe = list(_PROBE)

    def record(self, seconds: float, rounds: int, tokens: int, proposals: int, compiled: bool = False) -> None:
        """Takes one burst. Bursts add up to a sample, which begins again after one that compiled.

        Once a sample has a draft, only rounds with drafts count towards its length. Lookup drafts now and then, and the
        two or three drafts of eight rounds say little about what it yields.
        """
        held = self._sample
        sample = _Sample(held.seconds + seconds, held.rounds + rounds, held.tokens + tokens, held.proposals + proposals)
        complete = (sample.proposals or sample.rounds) >= SAMPLE_ROUNDS and sample.seconds > 0
        self._sample = _Sample() if complete or compiled else sample
        if complete and not compiled:
            self._weigh(sample.proposals > 0, sample.tokens / sample.seconds)

    def _weigh(self, drafted: bool, speed: float) -> None:
        if drafted and not self._warm:
            self._warm = True  # the first one also pays for reading the draft's weights from disk
            return
        speeds, margin = self._speeds, self._settings.min_speedup
        speeds[drafted] = 0.7 * speeds[drafted] + 0.3 * speed if drafted in speeds else speed
        if self._probe:
            # A probe cannot judge drafts that were never made, and waiting for some costs nothing.
            if drafted == self._probe[0]:
                self._probe.pop(0)
            if not self._probe:
                self._choose(speeds[True] >= margin * speeds[False])
        elif self._winner and speeds[False] > margin * speeds[True]:
            self._choose(False)
        else:
            self._left -= 1
            if not self._left:
                self._probe = list(_PROBE)

    def _choose(self, drafting: bool) -> None:
        settings = self._settings
        hold = 2 * self._hold if drafting == self._winner else settings.gate_reprobe
        self._winner, self._hold = drafting, min(hold, settings.gate_reprobe_max)
        self._left = self._hold
