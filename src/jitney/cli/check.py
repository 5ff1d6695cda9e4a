"""`jitney check`."""

from dataclasses import replace

import typer

from jitney.cli import FAILED, options, output, sessions
from jitney.cli.groups import with_groups


@with_groups
def check(model: options.ModelName, *, where: options.Where, json: options.Json = False) -> None:
    """Test on this device that a model's numbers can be trusted. By default at both precisions."""
    precisions: list[options.Precision] = [where.precision] if where.precision else ["exact", "fast"]
    first = sessions.open_session(model, fallback=False, **vars(replace(where, precision=precisions[0])))
    from jitney.checks import run_checks
    from jitney.session import Session

    same = {name: getattr(where, name) for name in ("device", "backend", "mesh", "threads", "context")}
    others = [Session(first.model, precision=name, fallback=False, **same) for name in precisions[1:]]
    with output.progress("checks") as update:
        checks = run_checks([first, *others], update)
    passed = all(found.result != "failed" for found in checks)
    route = first.route
    if json:
        output.print_json({"passed": passed, "checks": checks, "device": route.device, "backend": route.backend})
    else:
        rows = [(found.name, found.precision or "", found.result, found.detail) for found in checks]
        output.print_table(rows, ("check", "precision", "result", f"on {route.device}, {route.backend} back end"))
    if not passed:
        raise typer.Exit(FAILED)
