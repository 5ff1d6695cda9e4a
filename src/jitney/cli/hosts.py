"""The option that spreads a command over several hosts."""

import os
import re
import sys
from typing import Annotated

import typer

from jitney.model.errors import JitneyError

Hosts = Annotated[
    str | None,
    typer.Option(
        "--hosts",
        metavar="auto|HOST:PORT,I/N",
        help="Join a mesh of several processes: as Slurm or a TPU slice has started them, or as process I of N, where "
        "process 0 listens at HOST:PORT.",
    ),
]


def refuse_on_ray(engine: str, *given: str | None) -> None:
    if engine == "ray" and any(given):
        raise JitneyError("--engine ray gives each device a model of its own, so it takes no --mesh or --hosts")


def join(hosts: str, mesh: str | None) -> None:
    """Returns once every process has joined. It must come before JAX's first use of a device."""
    explicit = re.fullmatch(r"(\S+:[0-9]{1,5}),([0-9]{1,6})/([0-9]{1,6})", hosts)
    if hosts != "auto" and not (explicit and int(explicit[2]) < int(explicit[3])):
        raise JitneyError(
            f"--hosts is {hosts!r}; it must be auto, or like node1:7000,0/2 with processes counted from 0"
        )
    if mesh is None:
        raise JitneyError("--hosts needs --mesh. For processes that each work alone, use --shard")
    import jax

    # That service would swallow the SIGTERM with which a scheduler ends a job.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        if explicit:
            address, index, count = explicit.groups()
            jax.distributed.initialize(address, int(count), int(index), cluster_detection_method="deactivate")
        else:
            jax.distributed.initialize()
    except (RuntimeError, ValueError) as error:
        advice = "" if explicit else " Outside Slurm and TPU slices, give --hosts HOST:PORT,I/N"
        raise JitneyError(f"cannot join the other processes: {error}{advice}") from error
    # The libraries that connect the devices print to descriptor 1, where only the command's result belongs.
    sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="backslashreplace")
    os.dup2(2, 1)
