"""Fills in the parts of the site that follow from the code. MkDocs calls the `on_` functions."""

import importlib
import re
from typing import Any

import griffe
import typer

from jitney.cli.app import app


def on_page_markdown(markdown: str, **_: Any) -> str:
    markdown = re.sub(r"<!-- every name in (\S+) -->", lambda found: _names(found[1]), markdown)
    return re.sub("<!-- every command -->", lambda _: _commands(), markdown)


def _names(module: str) -> str:
    names = sorted(importlib.import_module(module).__all__, key=lambda name: (name[0].isupper(), name))
    return "\n\n".join(f"::: {module}.{name}" for name in names)


def _commands() -> str:
    sections = []
    for name, command in typer.main.get_command(app).commands.items():  # type: ignore[attr-defined]
        context = typer.Context(command, info_name=f"jitney {name}", terminal_width=100)
        sections.append(f"## {name}\n\n```text\n{command.get_help(context)}\n```")
    return "\n\n".join(sections)


class FieldComments(griffe.Extension):
    """The comment at the end of a field's line is its description."""

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        if attr.docstring is None and attr.lines and (comment := re.search("  # (?!type:|noqa)(.+)", attr.lines[-1])):
            attr.docstring = griffe.Docstring(comment[1], parent=attr)
