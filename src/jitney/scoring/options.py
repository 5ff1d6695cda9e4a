"""What decides an output row, besides the model and the input row."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal

from jitney.engine.settings import MOST_TOP_LOGPROBS, whole
from jitney.model.errors import JitneyError
from jitney.model.text.chat import checked_arguments
from jitney.scoring.rows import prefix_token
from jitney.session import Session

LONG = ("error", "truncate", "rolling")
SINCE_FORMAT_2 = ("word_logprobs", "chat_template_kwargs", "prefix_contexts")


@dataclass(frozen=True)
class Options:
    context: int | None = None
    long: str = "error"
    prefix_token: int | Literal["auto"] | None = "auto"
    parse_special: bool = False
    text_column: str | None = None
    id_column: str | None = None
    keep_columns: Sequence[str] | str = ()  # names, or "all"
    token_logprobs: bool = False
    top_logprobs: int = 0
    word_logprobs: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    prefix_contexts: bool | None = None  # whether a context follows the prefix token: by default, if one was named

    @staticmethod
    def restored(settings: Mapping[str, Any]) -> "Options":
        """From a receipt's settings."""
        for field in fields(Options):
            if field.name not in settings and field.name not in SINCE_FORMAT_2:
                raise JitneyError(f"the receipt is damaged: it has no settings.{field.name}")
        known = {field.name: settings[field.name] for field in fields(Options) if field.name in settings}
        known.setdefault("prefix_contexts", False)
        return Options(**known)

    def settled(self, session: Session, format_1: bool = False) -> "Options":
        """Checked, and with the session's defaults in place."""
        if self.long not in LONG:
            raise JitneyError(f"long is {self.long!r}; the choices are {', '.join(LONG)}")
        kept, named = self.keep_columns, self.prefix_token != "auto" and not format_1
        if kept != "all":
            kept = [name.strip() for name in kept.split(",") if name.strip()] if isinstance(kept, str) else list(kept)
        return replace(
            self,
            context=session.context if self.context is None else whole("the context", self.context, 2, session.context),
            prefix_token=prefix_token(session.model.tokenizer, self.prefix_token),
            keep_columns=kept,
            top_logprobs=whole("top_logprobs", self.top_logprobs, 0, MOST_TOP_LOGPROBS),
            chat_template_kwargs=checked_arguments(self.chat_template_kwargs) or None,
            prefix_contexts=named if self.prefix_contexts is None else self.prefix_contexts,
        )

    def stored(self) -> dict[str, Any]:
        """The later settings are left out while they are off, so that those of format 1 compare with them."""
        return {name: value for name, value in asdict(self).items() if value or name not in SINCE_FORMAT_2}

    def columns(self) -> dict[str, str | None]:
        """The fields of an output row, with their types in a table."""
        scores = {"logprob": "float64", "n_tokens": "int64", "n_bytes": "int64", "perplexity": "float64"}
        asked = {
            **({"truncated": "bool"} if self.long == "truncate" else {}),
            **dict.fromkeys(("token_logprobs", "token_ids", "offsets") * bool(self.token_logprobs)),
            **dict.fromkeys(["top_logprobs"] * bool(self.top_logprobs) + ["words"] * bool(self.word_logprobs)),
        }
        return {"id": None, **scores, "is_greedy": "bool", **asked, "error": "string"}
