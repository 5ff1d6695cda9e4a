"""Sets JAX up for a command, and opens the model and the session that its arguments describe."""

import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jitney.model.model import Model
    from jitney.session import Session


def open_session(
    model: str,
    *,
    tokenizer: str | None = None,
    adapter: str | None = None,
    device: str = "auto",
    backend: str = "auto",
    default_context: int | None = None,
    **options: Any,
) -> "Session":
    """Loads a model into a session. `options` are the other keywords of `Session`, whose `draft` may name a model.

    `default_context` shortens the model's own unless a `context` is given.
    """
    platform = "cpu" if (device, backend) == ("auto", "native") else device
    loaded = open_model(model, tokenizer=tokenizer, adapter=adapter, device=platform, mesh=options.get("mesh"))
    from jitney.engine.generation.draft_source import names_a_model

    if isinstance(options.get("draft"), str) and names_a_model(options["draft"]):
        options["draft"] = open_model(options["draft"], device=platform, mesh=options.get("mesh"))
    if default_context is not None:
        options.setdefault("context", min(loaded.default_context, default_context))
    from jitney.session import Session

    return Session(loaded, device=device, backend=backend, **options)


def open_model(
    model: str,
    *,
    tokenizer: str | None = None,
    adapter: str | None = None,
    device: str = "auto",
    mesh: str | None = None,
) -> "Model":
    """Sets JAX up for `device`, loads a model and prints its notices."""
    from jitney.model.files.locate import locate

    locate(model)  # a wrong name is refused before the seconds that JAX takes to import
    with _starting():
        configure_jax(device)
        from jitney.engine.device.mesh import sends_weights
        from jitney.model.loading import load

        loaded = load(model, tokenizer=tokenizer, adapter=adapter, lazy=sends_weights(device, mesh))
    for notice in loaded.notices:
        logging.getLogger("jitney").warning("%s", notice)
    return loaded


@contextmanager
def _starting() -> Iterator[None]:
    """What a process imports and loads first lives as long as it does, so searching it for garbage is wasted time."""
    if "jax" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def configure_jax(device: str) -> None:
    import platformdirs

    if "jax" not in sys.modules:  # otherwise this is someone's program, which may have patched what gets traced
        os.environ.setdefault("JITNEY_CACHE_DIR", str(platformdirs.user_cache_path("jitney") / "kept"))
    import jax

    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")  # so that no accelerator is started, and none of its memory taken
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = platformdirs.user_cache_path("jitney") / "compiled"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError:
            return  # the cache only saves time
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
