"""What may import what. Imports inside functions count too."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = {"model": "jitney.model", "decode": "jitney.decode", "spec": "jitney.spec", "src/jitney": "jitney"}
# Each imports only earlier ones.
HOST_PARTS = ["data", "engine", "session.py", "receipts.py", "jobs", "scoring", "evaluation", "server"]


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names)


def within(name, *packages):
    return any(name == package or name.startswith(f"{package}.") for package in packages)


def offenders(folder, forbidden):
    files = [ROOT / folder] if folder.endswith(".py") else sorted((ROOT / folder).rglob("*.py"))
    assert files
    return [
        f"{file.relative_to(ROOT)} imports {name}"
        for file in files
        for name in imported(file.read_bytes())
        if forbidden(name)
    ]


def test_every_form_of_import_is_seen():
    source = "import a.b, c as d\ndef f():\n    from e.g import h\nfrom .i import j"
    assert set(imported(source)) == {"a.b", "c", "e.g.h", ".i.j"}


@pytest.mark.parametrize("folder", LAYERS)
def test_imports_are_absolute_and_run_one_way(folder):
    allowed = list(LAYERS.values())[: list(LAYERS).index(folder) + 1]
    assert not offenders(folder, lambda name: name[0] == "." or (within(name, "jitney") and not within(name, *allowed)))


@pytest.mark.parametrize("part", HOST_PARTS)
def test_the_parts_of_the_host_import_one_way(part):
    later = [f"jitney.{Path(name).stem}" for name in HOST_PARTS[HOST_PARTS.index(part) + 1 :]]
    assert not offenders(f"src/jitney/{part}", lambda name: within(name, *later, "jitney.cli"))


@pytest.mark.parametrize("folder", LAYERS)
def test_the_product_imports_no_peer_and_no_test_code(folder):
    assert not offenders(folder, lambda name: within(name, "torch", "transformers", "llama_cpp", "tests", "support"))


@pytest.mark.parametrize("folder", [*LAYERS, "tests"])
def test_nothing_imports_experiments(folder):
    assert not offenders(folder, lambda name: within(name, "experiments"))


def test_model_files_are_read_without_jax():
    def forbidden(name):
        own = within(name, "jitney.model.files", "jitney.model.errors", "jitney.model.metadata")
        return within(name, "jax", "flax") or (within(name, "jitney") and not own)

    assert not offenders("model/files", forbidden) + offenders("model/metadata.py", forbidden)
