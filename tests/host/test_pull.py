"""`pull` against a stand-in for the hub's client, and `locate` on the cache that it fills."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

import jitney
from jitney.model.errors import JitneyError
from jitney.model.files.hub_cache import Origin
from jitney.model.files.locate import locate
from jitney.pull import pull
from jitney.receipts import model_record
from support.data import TINY

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = ["config.json", "tokenizer.json", "tokenizer_config.json"]
OLD = ["config.json", "vocab.json", "merges.txt", "additional_chat_templates/tool_use.jinja"]
SHARDS = ["model-1.safetensors", "model-2.safetensors"]
SPLIT = ["q8/m-00001-of-00002.gguf", "q8/m-00002-of-00002.gguf"]
COMMITS = {"main": "0" * 40, "step8": "8" * 40, "refs/pr/1": "1" * 40}
ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]
REPOSITORIES = {
    SMOL: [*SMALL, "model.safetensors", "pytorch_model.bin", "onnx/model.onnx", "onnx/config.json", "vocab.json"],
    "owner/sharded": [*SMALL, *SHARDS, "model.safetensors.index.json", "consolidated.safetensors"],
    "owner/one": ["README.md", "config.json", "m[1].gguf", "mmproj-f16.gguf", "imatrix.gguf"],
    "owner/lora": [*ADAPTER, "training_args.bin"],
    "owner/old": [*OLD, "model.safetensors"],
    "owner/several": ["a.gguf", *SPLIT],
    "owner/pickled": [*SMALL, "pytorch_model.bin"],
    "owner/mute": ["config.json", "model.safetensors"],
    "owner/head": ["config.json", "model.safetensors", "pytorch_model.bin"],
}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    def model_info(repository, revision):
        if repository not in REPOSITORIES:
            raise errors.RepositoryNotFoundError("404", response=MagicMock())
        commits = [sha for sha in COMMITS.values() if sha.startswith(revision)] + [COMMITS.get(revision)]
        if commits[0] is None:
            raise errors.RevisionNotFoundError("404", response=MagicMock())
        files = [SimpleNamespace(rfilename=name) for name in REPOSITORIES[repository]]
        return SimpleNamespace(sha=commits[0], siblings=files)

    def hf_hub_download(repository, name, revision):
        path = tmp_path / f"models--{repository.replace('/', '--')}" / "snapshots" / revision / name
        path.parent.mkdir(parents=True, exist_ok=True)
        own = {"draft_vocab_size": 8} if repository == "owner/head" else {}
        path.write_text(json.dumps({"weight_map": dict(enumerate(SHARDS))} | own))
        return str(path)

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("smollm2-135m", [*SMALL, "model.safetensors"]),
        ("owner/sharded", [*SMALL, *SHARDS, "model.safetensors.index.json"]),
        ("owner/one", ["m[1].gguf"]),
        ("owner/lora", ADAPTER),
        ("owner/head", ["config.json", "model.safetensors"]),
        ("owner/old", [*OLD, "model.safetensors"]),
        ("owner/several/a.gguf", ["a.gguf"]),
        (f"owner/several/{SPLIT[0]}", SPLIT),
        (f"owner/several/{SPLIT[1]}", SPLIT),
    ],
)
def test_only_what_is_needed_is_pulled_and_then_found(cache, name, expected):
    path = pull(name)
    (snapshot,) = cache.glob("*/snapshots/*")
    assert {file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*.*")} == set(expected)
    assert path == (snapshot / expected[0] if expected[0].endswith(".gguf") else snapshot)
    assert locate(name) == path


def test_the_hub_client_finds_the_same_file_in_the_cache():
    pull("smollm2-135m")
    assert Path(huggingface_hub.try_to_load_from_cache(SMOL, "config.json")).parent == locate(SMOL)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/several", f"several GGUF files. Choose one:\n.*several/a.gguf\n.*several/{SPLIT[0]}$"),
        ("owner/several/b.gguf", "has no b.gguf. Choose one"),
        ("owner/pickled", "Pickled weights are never read"),
        ("owner/absent", "no repository owner/absent"),
        ("smollm9", "aliases are qwen2.5-0.5b, .*smollm2-1.7b"),
        ("owner/one@step9", "owner/one has no branch, tag or commit step9"),
        ("owner/one@../../x", "is not a hub id"),
        ("owner/several@step8", "several/a.gguf@step8"),
        ("owner/one/../../x.gguf", "is not a hub id"),
    ],
)
def test_what_cannot_be_pulled_downloads_nothing(cache, name, message):
    with pytest.raises(JitneyError, match=message):
        pull(name)
    assert not list(cache.iterdir())


def test_the_weights_of_a_model_without_a_tokenizer_are_not_pulled(cache):
    with pytest.raises(JitneyError, match=r"has no tokenizer\.json"):
        pull("owner/mute")
    assert [file.name for file in cache.glob("*/snapshots/*/*")] == ["config.json"]


def test_without_a_network_only_a_pulled_model_is_there(monkeypatch, caplog):
    path = pull("smollm2-135m")
    monkeypatch.setattr(huggingface_hub, "model_info", MagicMock(side_effect=errors.HTTPError("no route")))
    assert pull("smollm2-135m") == path
    assert "already in the cache" in caplog.text
    with pytest.raises(JitneyError, match=r"could not download owner/one \(no route\). Check the network"):
        pull("owner/one")


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_file_is_named_with_its_repository_and_the_remedy(file):
    (pull("smollm2-135m") / file).unlink()
    with pytest.raises(JitneyError, match=f"^{file} of {SMOL} is not in .* `jitney pull smollm2-135m`"):
        locate("smollm2-135m")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("qwen3-0.6b", "Qwen/Qwen3-0.6B is not in .* `jitney pull qwen3-0.6b`"),
        ("owner/one", "no file or folder owner/one, .* `jitney pull owner/one`"),
        ("smollm9", "aliases are qwen2.5-0.5b, .*smollm2-1.7b"),
        ("models/typo.gguf", "no file or folder models/typo.gguf$"),
        ("./" + "x" * 5000, "no file or folder"),
        ("owner/one:Q4_K_M", "one of its quantizations owner/repo/file.gguf"),
        ("hf.co/owner/one", "is named owner/repo"),
    ],
    ids=range(7),
)
def test_locating_never_downloads(cache, name, message):
    with pytest.raises(JitneyError, match=message):
        locate(name)
    assert not list(cache.iterdir())


def test_several_pulled_files_need_a_choice():
    pull("owner/several/a.gguf")
    pull(f"owner/several/{SPLIT[0]}")
    with pytest.raises(JitneyError, match=f"Name one: owner/several/a.gguf, owner/several/{SPLIT[0]}$"):
        locate("owner/several")


def test_a_path_wins_over_an_alias(cache):
    pull("smollm2-135m")
    (cache / "smollm2-135m").mkdir()
    assert locate("smollm2-135m") == Path("smollm2-135m")


def test_an_upstream_commit_hides_no_file_and_changes_no_quantization(monkeypatch, caplog):
    first = pull("owner/several/a.gguf")
    monkeypatch.setitem(COMMITS, "main", "2" * 40)
    second = pull(f"owner/several/{SPLIT[0]}")
    assert (locate("owner/several/a.gguf"), locate(f"owner/several/{SPLIT[0]}")) == (first, second)
    assert "from commit 000000000000" in caplog.text
    with pytest.raises(JitneyError, match="several files of owner/several are here"):
        locate("owner/several")
    assert pull("owner/several/a.gguf") == locate("owner/several/a.gguf") != first


def test_a_folder_stays_in_use_when_another_program_moves_main(cache):
    path = pull("smollm2-135m")
    newer = Path(huggingface_hub.hf_hub_download(SMOL, "config.json", "2" * 40)).parent
    (path.parents[1] / "refs" / "main").write_text(newer.name)
    assert locate("smollm2-135m") == path


def test_an_interrupted_download_leaves_the_earlier_model(monkeypatch):
    path = pull("smollm2-135m")
    monkeypatch.setitem(COMMITS, "main", "2" * 40)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", MagicMock(side_effect=OSError("disk full")))
    assert pull("smollm2-135m") == locate("smollm2-135m") == path


def test_a_projector_is_no_model():
    path = pull("owner/one")
    pull("owner/one/mmproj-f16.gguf")
    assert locate("owner/one") == path


@pytest.mark.parametrize(
    ("revision", "commit"), [("step8", "8" * 40), ("refs/pr/1", "1" * 40), ("8" * 40, "8" * 40), ("8" * 7, "8" * 40)]
)
def test_a_revision_is_a_model_of_its_own(revision, commit):
    main, other = pull("owner/several/a.gguf"), pull(f"owner/several/{SPLIT[0]}", revision)
    name = f"owner/several@{revision}"
    assert (locate("owner/several"), locate(name), locate(f"owner/several@{commit[:9]}")) == (main, other, other)
    origin = Origin.of(name, other)
    assert (origin, locate(origin.pinned())) == (Origin("owner/several", revision, commit, SPLIT[0]), other)
    for absent in (f"owner/several/{SPLIT[0]}", f"owner/several/a.gguf@{revision}"):
        with pytest.raises(JitneyError, match=f"`jitney pull {absent}`"):
            locate(absent)


def test_the_ways_to_name_a_revision():
    assert pull("smollm2-135m@step8") == pull(SMOL, "step8") == locate(f"{SMOL}@step8") == locate("smollm2-135m@step8")
    assert pull("owner/several@step8/a.gguf") == locate("owner/several/a.gguf@step8")
    with pytest.raises(JitneyError, match="give one"):
        pull("smollm2-135m@step8", "main")


def test_a_receipt_records_the_revision(cache):
    shutil.copyfile(TINY / "llama" / "model.gguf", pull("owner/one@step8"))
    record = model_record(jitney.Session(jitney.load("owner/one@step8")))
    assert record["revision"] == {
        "repository": "owner/one",
        "revision": "step8",
        "commit": "8" * 40,
        "file": "m[1].gguf",
    }
    assert "revision" not in model_record(jitney.Session(jitney.load(TINY / "llama" / "model.gguf")))
