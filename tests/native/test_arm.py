"""The Arm kernels under qemu, against this machine's, which tests/model/ops holds to its references.

`make test-arm` builds what these need, and runs them.
"""

import io
import os
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from jitney.model.ops import library
from jitney.model.weights.layouts import LAYOUTS

BUILD = Path(os.environ.get("JITNEY_ARM_BUILD", ""))
SETS = ["portable", "neon_dot", "neon_i8mm"]
# Without a dot product, the activations for these are rounded more coarsely.
COARSER = [f"fast/{list(LAYOUTS).index(name)}" for name in ("Q8_0", "IQ4_NL", "IQ4_XS")]
pytestmark = pytest.mark.skipif(not BUILD.name, reason="`make test-arm` runs these")


@cache
def results(*command):
    """By instruction set, then by name. After an @ comes the number of rows that were computed together."""
    output, found = io.BytesIO(subprocess.check_output(command)), {}
    while line := output.readline().decode():
        name, count = line.split()
        instruction_set, name = name.split("/", 1)
        found.setdefault(instruction_set, {})[name] = np.frombuffer(output.read(4 * int(count)), np.float32)
    return found


def on_arm(processor="max"):
    emulator = ("qemu-aarch64", "-cpu", processor, "-L", "/usr/aarch64-linux-gnu")
    return results(*emulator, BUILD / "run_arm", BUILD / "libjitney_kernels.so")


def on_avx2():
    return results(BUILD / "run_host", library.library()._name)["avx2"]


@pytest.mark.parametrize(("processor", "count"), [("cortex-a53", 1), ("neoverse-n1", 2), ("max", 3)])
def test_a_processor_runs_the_sets_that_it_has(processor, count):
    assert list(on_arm(processor)) == SETS[:count]


@pytest.mark.parametrize("instruction_set", SETS)
def test_the_values_are_those_of_avx2(instruction_set):
    found, expected = on_arm()[instruction_set], on_avx2()
    assert found.keys() == expected.keys()
    for name, values in found.items():
        assert not np.isnan(values).any(), name
        if name.split("@")[0] in COARSER and instruction_set != "portable":
            exact = expected[name.replace("fast", "exact")]
            assert np.linalg.norm(values - exact) < np.linalg.norm(expected[name] - exact), name
        elif name.startswith(("weights", "exact", "fast", "draw")):
            np.testing.assert_array_equal(values, expected[name], name)
        else:  # these sum over a vector's lanes
            np.testing.assert_allclose(values, expected[name], rtol=2e-6, atol=2e-6, err_msg=name)
    assert found["denormal"] == 0


@pytest.mark.parametrize("instruction_set", SETS)
def test_a_row_ignores_the_other_rows_and_the_threads(instruction_set):
    found = on_arm()[instruction_set]
    alone = {name: found[f"{name.split('@')[0]}@1"] for name in found if "@" in name}
    assert len(alone) > 12 * len(LAYOUTS)
    for name, expected in alone.items():
        np.testing.assert_array_equal(found[name], expected, name)


def test_the_matrix_instruction_gives_the_bits_of_the_dot_product():
    for name, expected in on_arm()["neon_dot"].items():
        np.testing.assert_array_equal(on_arm()["neon_i8mm"][name], expected, name)
