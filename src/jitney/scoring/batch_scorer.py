"""`jitney.BatchScorer`."""

import logging
import os
from collections.abc import Mapping
from dataclasses import fields
from functools import cached_property
from typing import Any

import numpy as np

from jitney.data.records import Record
from jitney.engine.device.mesh import sends_weights
from jitney.jobs.task import FAR_ALONG
from jitney.model.errors import JitneyError
from jitney.model.loading import load
from jitney.model.model import Model
from jitney.scoring.blocks import RowScorer
from jitney.scoring.options import Options
from jitney.scoring.run import session_for

_LOADING = ("dtype", "tokenizer", "adapter")


class BatchScorer:
    """Adds the fields of `jitney.score` to batches of rows, in a pipeline of your own such as Ray Data's.

        dataset.map_batches(jitney.BatchScorer, fn_constructor_args=["model.gguf"], concurrency=8)

    A batch is a dict of columns, a pandas DataFrame or an Arrow table, and comes back as the same with more columns.
    The keywords are those of `jitney.score` and `jitney.load`. The model loads at the first batch, so a scorer can be
    pickled and sent to another process at any time.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Model,
        *,
        batch_size: int | None = None,
        keep_going: bool = False,
        **keywords: Any,
    ) -> None:
        if given := keywords.keys() & {"keep_columns", "id_column"}:
            raise JitneyError(f"BatchScorer takes no {given.pop()}: a batch keeps all its columns")
        if isinstance(model, Model) and (given := keywords.keys() & set(_LOADING)):
            raise JitneyError(f"{given.pop()} goes with a model's name: this one is loaded, so give it to jitney.load")
        self._options = Options(**{f.name: keywords.pop(f.name) for f in fields(Options) if f.name in keywords})
        self._model, self._batch_size, self._keep_going, self._keywords = model, batch_size, keep_going, keywords

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_scorer"}

    def __call__(self, batch: Any) -> Any:
        is_arrow = hasattr(batch, "append_column")
        if not (is_arrow or isinstance(batch, Mapping) or hasattr(batch, "assign")):
            raise JitneyError(f"a batch is a dict of columns, a DataFrame or a table, not {type(batch).__name__}")
        given = batch.to_pydict() if is_arrow else {name: list(column) for name, column in batch.items()}
        added = self._columns(given)
        if is_arrow:
            import pyarrow

            for name, column in added.items():
                kind = self._options.columns()[name]
                batch = batch.append_column(name, pyarrow.array(column, kind and pyarrow.type_for_alias(kind)))
            return batch
        return {**batch, **added} if isinstance(batch, Mapping) else batch.assign(**added)

    @cached_property
    def _scorer(self) -> RowScorer:
        placement = dict(self._keywords)
        loading = {name: placement.pop(name) for name in _LOADING if name in placement}
        # Ray and other schedulers say here how many cores a worker has been given.
        if (cores := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(cores):
            placement.setdefault("threads", int(cores))
        loading["lazy"] = not loading.get("dtype") and sends_weights(placement.get("device"), placement.get("mesh"))
        model = self._model if isinstance(self._model, Model) else load(os.fspath(self._model), **loading)
        for notice in model.notices:
            logging.getLogger("jitney").warning("%s", notice)
        session = session_for(model, self._options.context, placement)
        return RowScorer(session, self._options, self._keep_going, self._batch_size)

    def _columns(self, given: Mapping[str, list[Any]]) -> dict[str, np.ndarray]:
        """Every batch gets the same columns of the same types. A row with an error has NaN and zeros."""
        kinds = {name: kind for name, kind in self._options.columns().items() if name != "id"}
        if not self._keep_going:
            del kinds["error"]
        if taken := kinds.keys() & given.keys():
            raise JitneyError(f"the batch already has a column {taken.pop()!r}: rename it, or its values would be lost")
        rows = (dict(zip(given, values, strict=True)) for values in zip(*given.values(), strict=True))
        records = (Record(index, row, unit="the batch's row") for index, row in enumerate(rows))
        outputs = []
        for block in self._scorer.scored(enumerate(records), FAR_ALONG):
            if block.bad:
                raise block.bad
            outputs += block.outputs
        return {name: _column([output.get(name) for output in outputs], kind) for name, kind in kinds.items()}


def _column(values: list[Any], kind: str | None) -> np.ndarray:
    if kind in (None, "string"):
        return np.fromiter(values, object, len(values))
    return np.array([(np.nan if kind == "float64" else 0) if value is None else value for value in values], kind)
