"""A name means one thing, and a back end's name is no stand-in for one of its properties."""

import ast
import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
NODES = [
    (path.relative_to(ROOT).as_posix(), node)
    for folder in ("model", "decode", "spec", "src")
    for path in sorted((ROOT / folder).rglob("*.py"))
    for node in ast.walk(ast.parse(path.read_bytes()))
]
BACKENDS = {"native", "pallas", "xla"}


def test_no_two_classes_share_a_name():
    counts = Counter(node.name for _, node in NODES if isinstance(node, ast.ClassDef))
    # jitney.spec.Request and jitney.embedded.Request are both released.
    assert {name: count for name, count in counts.items() if count > 1} == {"Request": 2}


def test_only_code_that_chooses_or_reports_a_back_end_compares_its_name():
    def names_a_backend(node):
        return any(isinstance(part, ast.Constant) and part.value in BACKENDS for part in ast.walk(node))

    comparing = {path for path, node in NODES if isinstance(node, ast.Compare) and names_a_backend(node)}
    choosing = {"engine/device/placement.py", "engine/device/mesh.py", "checks.py", "cli/sessions.py", "cli/jobs.py"}
    assert comparing <= {f"src/jitney/{path}" for path in (*choosing, "receipts.py")} | {"model/training.py"}
    assert "src/jitney/engine/device/placement.py" in comparing


def test_the_architecture_page_names_real_files_and_what_they_define():
    page = " ".join((ROOT / "docs" / "architecture.md").read_text("utf-8").split())
    defined = {(path, node.name) for path, node in NODES if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    named = {(path, name) for name, path in re.findall(r"`(\w+)` in `([\w/]+\.py)`", page)}
    assert len(named) > 20 and not named - defined
    assert not [path for path in re.findall(r"`(\w+/[\w/]+\.(?:py|cc))`", page) if not (ROOT / path).exists()]
