"""What a chat template is told besides a row's messages."""

from collections.abc import Mapping
from datetime import date
from typing import Any

from jitney.data.records import Record, as_list
from jitney.jobs.identity import date_of
from jitney.jobs.journal import Header
from jitney.model.errors import JitneyError
from jitney.model.text.chat import checked_arguments
from jitney.model.text.tokenizer import Tokenizer

TEMPLATE_FIELDS = ("tools", "documents", "chat_template_kwargs")


def template_date(tokenizer: Tokenizer, earlier: Header | None, today: date) -> date | None:
    """The day that the chat template is told, if it reads the clock. One day serves for all rows of a job."""
    templates = tokenizer.template_for(fallback_chatml=True), tokenizer.template_for([], fallback_chatml=True)
    if not any("strftime_now" in template for template in templates):
        return None
    recorded = date_of(earlier) if earlier else None
    try:
        return today if recorded is None else date.fromisoformat(recorded)
    except (TypeError, ValueError):
        raise JitneyError(f"the recorded date, {recorded!r}, is damaged") from None


def template_arguments(record: Record, common: Mapping[str, Any] | None, day: date | None) -> dict[str, Any]:
    """The row's own arguments prevail over the `common` ones."""
    own = checked_arguments(record.decoded("chat_template_kwargs"))
    lists = {name: as_list(name, record.get(name)) for name in ("tools", "documents") if record.holds(name)}
    clock = {"strftime_now": day.strftime} if day else {}
    # Parquet gives each row the keys of all the others, as nulls.
    return (
        clock | {**(common or {})} | {name: value for name, value in (own | lists).items() if value not in (None, [])}
    )
