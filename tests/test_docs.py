"""The manual's links and navigation. `make docs` checks the generated pages too."""

import re
from pathlib import Path

import markdown
import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))
GENERATED = ("api.md", "flags.md")


def rendered(path):
    return markdown.markdown(path.read_text("utf-8"), extensions=["fenced_code", "tables", "toc"])


def broken_links(page):
    for target in re.findall(r'<(?:a|img) [^>]*?(?:href|src)="(?!\w+:)([^"]*)"', rendered(page)):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        if not path.exists() or (anchor and path.name not in GENERATED and f'id="{anchor}"' not in rendered(path)):
            yield target


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    assert not list(broken_links(page))


def test_a_broken_link_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text("## Two `words`\n\n[a](#two-words) [b](a.md#one) ![c](c.png) `[d](e)`")
    assert list(broken_links(page)) == ["a.md#one", "c.png"]


@pytest.mark.parametrize("listing", ["mkdocs.yml", "README.md"])
def test_every_page_is_listed(listing):
    listed = re.findall(r"[\w-]+\.md", (ROOT / listing).read_text("utf-8"))
    assert not {page.name for page in PAGES} - set(listed)
