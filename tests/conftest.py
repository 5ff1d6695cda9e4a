"""Settings that must be in place before JAX starts. They are environment variables, so child processes share them."""

import gc
import os
import shutil
import signal
import tempfile

import pytest
from hypothesis import settings

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JITNEY_CACHE_GB"] = "0"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES"] = "-1"

# A shell starts background jobs with Ctrl-C ignored, and the tests of Ctrl-C would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

gc.set_threshold(50_000)  # tracing makes so many objects that the usual 700 costs a twelfth of the time

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def pytest_configure(config):
    """Identical programs compile once a run, or once for all runs that name a folder in `JITNEY_TEST_CACHE`.

    xdist's workers inherit the folder from the process that starts them.
    """
    if kept := os.environ.get("JITNEY_TEST_CACHE"):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = kept
    elif not hasattr(config, "workerinput"):
        folder = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="jitney-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(scope="session", autouse=True)
def stand_ins_compile_quickly():
    """Where a CPU stands in for an accelerator or a mesh, its machine code matters only to the bits of `pallas`."""
    from jitney.engine.device.placement import Placement
    from support.programs import QUICK

    def options(placement, usual=Placement.compiler_options.fget):
        stands_in = placement.device.platform == "cpu" and not placement.is_host
        return QUICK if stands_in and placement.backend == "xla" else usual(placement)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Placement, "compiler_options", property(options))
        yield
