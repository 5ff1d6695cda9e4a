"""Runs programs that start a Ray cluster of their own, which stays on loopback and ends with them."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def confined(home):
    """The environment in which Ray contacts nothing and finds no other cluster, even if Jitney's own care fails.

    Ray's API server asks the clouds' metadata addresses where it is, unless this file tells it.
    """
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    own = {"HOME": home, "RAY_TMPDIR": home, "RAY_ADDRESS": "local", "RAY_USAGE_STATS_ENABLED": "0"}
    own |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "JAX_NUM_CPU_DEVICES": "1"}
    return os.environ | own | {"RAY_worker_niceness": "0"}  # or the tests on the other core would starve the workers


class Program(subprocess.Popen):
    def __init__(self, arguments, home):
        self._out, self._err = Path(home, "out"), Path(home, "err")
        with self._out.open("w") as out, self._err.open("w") as err:
            command = [sys.executable, *map(str, arguments)]
            super().__init__(command, env=confined(home), stdout=out, stderr=err, start_new_session=True)

    def result(self):
        """The exit status, and what it printed to each stream."""
        return self.wait(), self._out.read_text(), self._err.read_text()

    def family(self, named=""):
        """The living processes of its session, orphans included, whose command holds `named`."""
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found += [process] * (named in " ".join(process.cmdline()))
        return found

    def addresses(self):
        """At which those processes listen, or to which they are connected."""
        found = set()
        for process in self.family():
            with suppress(psutil.Error):
                found |= {end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end}
        return found


@contextmanager
def started(*arguments):
    """Python, with these arguments."""
    # The paths of Ray's sockets must be short.
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home,
        Program(arguments, home) as program,
    ):
        try:
            yield program
        finally:
            for process in program.family():
                with suppress(psutil.Error):
                    process.kill()
