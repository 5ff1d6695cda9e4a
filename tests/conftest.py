"""Settings that must be in place before JAX starts. They are environment variables, so child processes share them."""

import os
import shutil
import signal
import tempfile

from hypothesis import settings

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JITNEY_CACHE_GB"] = "0"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES"] = "-1"

# A shell starts background jobs with Ctrl-C ignored, and the tests of Ctrl-C would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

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
