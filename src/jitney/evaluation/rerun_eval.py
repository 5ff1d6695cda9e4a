"""Runs lm-evaluation-harness again, with the tasks and the settings that its results record."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec
from pathlib import Path

from jitney.evaluation.saved import Saved, field
from jitney.model.errors import ComputeError, JitneyError
from jitney.receipts import JsonObject
from jitney.session import Session

# Only these are taken from a result, which may come from anyone. None of them writes, uploads or runs code.
_MODEL_SETTINGS = (
    *("max_gen_toks", "prefix_token_id", "think_end_token"),
    *("enable_thinking", "chat_template_kwargs"),
)
_SEEDS = {"random": "random", "numpy_random": "numpy", "torch_random": "torch", "fewshot_random": "fewshot"}


def require_harness() -> None:
    if find_spec("lm_eval") is None:
        raise JitneyError("eval needs lm-evaluation-harness: pip install 'jitney[eval]'")


@contextmanager
def harness_errors() -> Iterator[None]:
    """A task is the user's own configuration and code, and can fail in any way."""
    try:
        yield
    except (JitneyError, ComputeError, MemoryError):
        raise
    except Exception as error:
        logging.getLogger("lm_eval").debug("The harness failed", exc_info=True)
        raise JitneyError(f"lm-eval stopped with {type(error).__name__}: {error}") from error


def rerun(saved: Saved, session: Session, include_path: str | Path | None, unsafe_code: bool) -> JsonObject:
    """`include_path` takes the place of the folders that the tasks came from."""
    if saved.result is saved.receipt:
        raise JitneyError("the receipt of an eval does not name its tasks: give the whole result")
    require_harness()
    import lm_eval.tasks

    from jitney.evaluation.harness import JitneyLM

    result, config = saved.result, saved.result["config"]
    arguments = config.get("model_args") if isinstance(config.get("model_args"), dict) else {}
    settings = saved.receipt.get("settings", arguments)
    tokenizer = session.model.tokenizer
    if saved.receipt["format"] == 1:
        tokenizer = tokenizer.format_1()
        settings = {"prefix_token_id": tokenizer.prefix_id} | settings
    model = JitneyLM(
        session,
        batch_size=saved.receipt["environment"].get("batch_size", config.get("batch_size")) or "auto",
        **{name: settings[name] for name in _MODEL_SETTINGS if name in settings},
    )
    model.tokenizer = tokenizer
    configs, groups = field(result, "configs", dict), field(result, "group_subtasks", dict)
    with harness_errors(), redirect_stdout(sys.stderr):  # a task may print
        folders = [str(include_path)] if include_path else _task_folders(configs)
        manager = lm_eval.tasks.TaskManager(include_path=folders or None)
        names = [name for name in result["results"] if not any(name in members for members in groups.values())]
        if missing := [name for name in names if name not in manager.all_tasks]:
            raise JitneyError(f"lm-eval has no task {missing[0]!r}: say where it is defined with --include-path")
        loaded = manager.load(names)
        for name, task in loaded["tasks"].items():
            task.set_config("num_fewshot", result["n-shot"].get(name, 0))
        again = lm_eval.simple_evaluate(
            model,
            tasks=[(loaded["tasks"] | loaded["groups"])[name] for name in names],
            task_manager=manager,
            log_samples=False,
            apply_chat_template=bool(result.get("chat_template") or settings.get("chat")),
            system_instruction=result.get("system_instruction"),
            fewshot_as_multiturn=result.get("fewshot_as_multiturn") is not False,
            confirm_run_unsafe_code=unsafe_code,
            **{name: config[name] for name in ("limit", "gen_kwargs", "bootstrap_iters", "samples") if name in config},
            **{f"{ours}_seed": config.get(f"{theirs}_seed") for ours, theirs in _SEEDS.items()},
        )
    return again | {name: result[name] for name in ("system_instruction", "fewshot_as_multiturn") if name in result}


def _task_folders(configs: JsonObject) -> Sequence[str]:
    """Those of the tasks that are not the harness's own, wherever it was installed."""
    sources = {Path(config.get("metadata", {}).get("config_source", "")) for config in configs.values()}
    own = {path.parent for path in sources if path.is_file() and "/lm_eval/tasks/" not in path.as_posix()}
    for folder in sorted(own):
        logging.getLogger("jitney").warning("reading the tasks in %s, whose code runs as it did in the eval", folder)
    return sorted(map(str, own))
