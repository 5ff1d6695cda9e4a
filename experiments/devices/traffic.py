"""Counts what an optimized GPU program launches, and the bytes that those launches read and write.

A program compiled without a device has no cost analysis, so this reads its text. Each operand and result counts once
for each launch: a sliced or gathered operand by what is taken, and an update in place by the update. It knows nothing
of the L2 cache, nor of tiles that read an operand again.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all", "add-dependency"}
COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-", "reduce-scatter")
SLICES, UPDATES = ("dynamic-slice", "slice", "gather"), ("scatter", "dynamic-update-slice")


class Instruction(NamedTuple):
    shape: str
    kind: str
    operands: list[str]
    line: str

    @property
    def scope(self) -> str:
        return "".join(re.findall(r'op_name="(.*?)"', self.line))

    @property
    def in_layer(self) -> bool:
        return "/Layer/" in self.scope

    def called(self, key: str) -> list[str]:
        """The computations that it names after `key`."""
        return re.findall(r"%([^\s,}]+)", " ".join(re.findall(rf"{key}=(\{{.*?\}}|\S+)", self.line)))


Computation = dict[str, Instruction]


@dataclass
class Cost:
    """`in_layers` counts the launches, conditionals and dynamic loops of all the layers together."""

    moved: Counter[str] = field(default_factory=Counter)  # bytes, by what moves them
    shared: Counter[str] = field(default_factory=Counter)  # the bytes that a device gives its collectives
    totals: Counter[str] = field(default_factory=Counter)
    in_layers: Counter[str] = field(default_factory=Counter)

    def note(self, what: str, in_layer: bool) -> None:
        self.totals[what] += 1
        self.in_layers[what] += in_layer

    def add(self, other: "Cost", times: int = 1) -> None:
        for name, counts in vars(other).items():
            getattr(self, name).update({key: count * times for key, count in counts.items()})


def size(shape: str) -> int:
    """The bytes of an array or a tuple, as HLO spells its shape."""
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shape)
    return sum(int(bits or 8) * math.prod(map(int, re.findall(r"\d+", sizes))) // 8 for bits, sizes in arrays)


class Traffic:
    """One step of a program whose rows each hold `positions`.

    A kernel picks for itself what it reads of a stack of weights or of a pool. `share(bytes)` says how much of an
    operand of that size this is.
    """

    def __init__(self, text: str, positions: int, share: Callable[[int], float]) -> None:
        self._positions, self._share = positions, share
        self._program: dict[str, Computation] = {}
        for line in text.splitlines():
            if head := re.match(r"(ENTRY )?%(\S+) \(.*\{$", line):
                current = self._program.setdefault("ENTRY" if head[1] else head[2], {})
            elif found := re.match(r"\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)", line):
                current[found[1]] = Instruction(found[2], found[3], re.findall(r"%([^\s,]+)", found[4]), line)

    def cost(self, name: str = "ENTRY", in_layer: bool = False) -> Cost:
        body, cost, forwards = self._program[name], Cost(), []
        # XLA leaves some of a layer's launches unlabelled, so in a scan over layers everything counts as theirs.
        for each in body.values():
            inside = in_layer or each.in_layer
            if each.kind == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', each.line)
                (loop,) = each.called("body")
                turn = self.cost(loop, inside or (bool(trips) and self._has_layers(loop)))
                if trips:
                    cost.add(turn, int(trips[1]))
                    continue
                cost.note("dynamic loops", inside)
                if block := re.search(r"blocks_of_(\d+)_positions", each.scope):
                    cost.add(turn, math.ceil(self._positions / int(block[1])))
                elif "/distribution/" not in each.scope:  # a penalty's loop takes no turn unless that is set
                    forwards.append(turn)
            elif each.kind == "conditional":
                cost.note("conditionals", inside)
                branches = [self.cost(branch, inside) for branch in each.called("_computations?")]
                # Outside a layer they are the sampler's, whose cheapest way is the greedy one.
                cost.add((max if inside else min)(branches, key=lambda branch: branch.moved.total()))
            elif each.kind == "call":
                cost.add(self.cost(*each.called("to_apply"), inside))
            elif each.kind not in FREE and not each.kind.endswith("-done"):
                cost.note("launches", inside)
                label = each.scope.rpartition("/Layer/")[2][-70:] or each.kind
                cost.moved[label] += self._moved(body, each)
                if self._is_collective(each):
                    cost.shared[label] += sum(size(body[name].shape) for name in each.operands)
        # A burst takes one turn. A speculative round takes either its pass with drafts or the one without.
        cost.add(max(forwards, key=lambda turn: turn.moved.total(), default=Cost()))
        return cost

    def _is_collective(self, each: Instruction) -> bool:
        wrapped = self._program[each.called("calls")[0]].values() if each.kind == "async-start" else [each]
        return any(inner.kind.startswith(COLLECTIVES) for inner in wrapped)

    def _has_layers(self, name: str) -> bool:
        return any(each.in_layer for each in self._program[name].values())

    def _moved(self, body: Computation, each: Instruction) -> int:
        operands = [size(body[name].shape) for name in each.operands]
        if "mosaic_gpu" in each.line and each.kind == "custom-call":
            return sum(round(count * self._share(count)) for count in [*operands, size(each.shape)])
        if not each.kind.startswith("fusion"):
            return sum(operands) + _written(each)
        inner = self._program[each.called("calls")[0]]
        written = _written([*inner.values()][-1])
        for update in (other for other in inner.values() if other.kind in UPDATES):
            written += size(inner[update.operands[2 if update.kind == "scatter" else 1]].shape) - size(update.shape)
        parameters = (name for name, other in inner.items() if other.kind == "parameter")
        return round(sum(_needed(inner, name) * size(inner[name].shape) for name in parameters)) + max(written, 0)


def _written(each: Instruction) -> int:
    """cuBLAS returns its workspace beside its result."""
    return size(re.sub(r", s8\[\d+\]\S*\)$", ")", each.shape) if "__cublas" in each.line else each.shape)


def _needed(body: Computation, name: str) -> float:
    """The share of a value in a fusion that is read. XLA may place a slice after the operations on what it takes."""

    @functools.cache
    def takers(name: str) -> dict[str, float]:
        """The slices that the value reaches, each with its share. One that is reached by two ways counts once."""
        users = {user: each for user, each in body.items() if name in each.operands}
        found = {} if users else {name: 1.0}
        for user, each in users.items():
            if each.operands[0] == name and each.kind in (*SLICES, "pad"):  # a slice may take all that was padded
                found[user] = share(user) * size(each.shape) / max(1, size(body[name].shape))
            elif each.kind not in UPDATES:
                found |= takers(user)
            elif each.operands[0] != name:
                found[user] = 1
        return found

    def share(name: str) -> float:
        return min(sum(takers(name).values()), 1)

    return share(name)
