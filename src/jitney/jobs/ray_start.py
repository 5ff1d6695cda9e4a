"""Joins a Ray cluster, or starts one that stays on this machine."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from jitney.model.errors import JitneyError

# A node dies if its agents take 15 seconds to import their modules. A later start finds those in the system's cache.
STARTS = 3


@contextmanager
def joined_cluster() -> Iterator[Any]:
    """Ray, joined to the cluster that `RAY_ADDRESS` names, or that `ray start` runs here, or else to a new one."""
    address = os.environ.get("RAY_ADDRESS") or ("auto" if os.path.exists(_latest_cluster()) else "local")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # Ray's core reports Ray Data's own habits as errors
    if address == "local":
        # It then listens on loopback only, as it does on macOS. Ray reads this when it is imported.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    try:
        import ray
        import ray.data
    except ImportError:
        raise JitneyError("--engine ray needs Ray: pip install 'jitney[ray]'") from None
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    _start(ray, address)
    try:
        yield ray
    finally:
        ray.shutdown()


def _start(ray: Any, address: str) -> None:
    for _ in range(STARTS):
        try:
            # Without a dashboard, the API server only gathers usage statistics. It asks the clouds' metadata addresses
            # where it is even if they are off, and no option of Ray's leaves it out.
            with mock.patch("ray._private.node.Node.start_api_server"):
                ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
            return
        except (ConnectionError, ValueError) as error:
            raise JitneyError(f"cannot join the Ray cluster: {error}") from error
        except Exception as error:  # Ray gives this one no class
            if "timed out during startup" not in str(error):
                raise
    raise JitneyError(
        f"Ray did not start in {STARTS} tries. It gives its processes 15 seconds, which a busy machine or a slow disk "
        "can exceed; raylet.err in Ray's logs has the cause"
    )


def _latest_cluster() -> str:
    """Where `ray start` leaves its address."""
    temporary = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    return os.path.join(temporary, "ray", "ray_current_cluster")
