"""Which files a user's words mean, and reading them from afar."""

import itertools

import fsspec
import pandas
import pytest
from fsspec.implementations.memory import MemoryFile

from jitney import JitneyError, files
from jitney.data import inputs, storage
from jitney.data.readers import read_records

TREE = ["b.jsonl.gz", "en/a.csv", "en/deep/c.txt", "README.md", "_SUCCESS", ".git/x.json", "state.json", "o.jsonl.job"]


@pytest.fixture(params=["disk", "url"])
def root(request, tmp_path):
    root = str(tmp_path) if request.param == "disk" else f"memory://{tmp_path.name}"
    for name in TREE:
        with fsspec.open(f"{root}/{name}", "w") as file:
            file.write("text\n")
    return root


def names(*places, **options):
    return [file.name for file in inputs.find(places, **options)]


def test_a_folder_gives_its_rows_files_and_names_the_others(root, caplog):
    assert names(root) == names(f"{root}/") == TREE[:3]
    assert "README.md" in caplog.text and "state.json" not in caplog.text
    assert names(root, format="text") == ["README.md", *TREE[:3]]
    assert names(root, excluding=storage.locate(f"{root}/en/")) == TREE[:1]
    assert f"lie within the output {root}/en" in caplog.text
    with pytest.raises(JitneyError, match="lies within the output"):
        names(f"{root}/en", excluding=storage.locate(f"{root}/"))


def test_a_pattern_names_files_from_its_last_plain_folder(root):
    assert names(f"{root}/**/*.txt", f"{root}/en/*.csv", f"{root}/b.jsonl.gz") == ["en/deep/c.txt", "a.csv", TREE[0]]
    assert names(f"{root}/e?") == names(f"{root}/e*/**") == TREE[1:3]
    assert [file.label for file in inputs.find([f"{root}/*/*.csv"])] == [f"{root}/en/a.csv"]


def test_a_file_is_read_once_and_a_missing_one_is_named(root, caplog):
    assert names(f"{root}/en", f"{root}/en/a.csv") == ["a.csv", "deep/c.txt"] and "twice" in caplog.text
    for place, message in {"*.pq": "no file matches", "c.jsonl": "c.jsonl: No such file"}.items():
        with pytest.raises(JitneyError, match=message):
            names(f"{root}/{place}")
    with pytest.raises(JitneyError, match="cannot reach nowhere://a"):
        names("nowhere://a")


def test_links_are_followed_and_a_name_may_look_like_a_pattern(tmp_path):
    (tmp_path / "blobs").mkdir(), (tmp_path / "snapshot").mkdir()
    (tmp_path / "blobs" / "a[1].txt").write_text("a")
    (tmp_path / "snapshot" / "b.txt").symlink_to(tmp_path / "blobs" / "a[1].txt")
    (tmp_path / "snapshot" / "more").symlink_to(tmp_path / "blobs")
    assert names(tmp_path / "snapshot") == names(tmp_path / "snapshot" / "*") == ["b.txt", "more/a[1].txt"]
    assert names(tmp_path / "blobs" / "a[1].txt") == ["a[1].txt"]


def test_a_remote_read_carries_on_where_it_failed(tmp_path, monkeypatch):
    lines, url = [str(number) for number in range(9000)], f"memory://{tmp_path.name}/a.txt"
    fsspec.filesystem("memory").pipe(url, "\n".join(lines).encode())
    faults, read = itertools.cycle([False, True, True]), MemoryFile.read

    def flaky(self, count):
        data = read(self, count)
        if next(faults):
            raise ConnectionResetError("reset by peer")
        return data

    monkeypatch.setattr(MemoryFile, "read", flaky, raising=False)
    monkeypatch.setattr(storage, "PAUSES_S", (0, 0))
    assert [record.get("text") for record in read_records(url)] == lines
    faults = itertools.repeat(True)
    with pytest.raises(JitneyError, match=r"a\.txt: reset by peer"):
        list(read_records(url))


def test_a_text_comes_in_pieces_that_may_split_a_character(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PIECE", 3)
    (tmp_path / "a").write_bytes("aé€\r\nb".encode())
    assert list(files.text_pieces(tmp_path / "a")) == ["aé", "€", "\r\nb"]
    (tmp_path / "a").write_bytes(b"ab\xe2\x82c")
    with pytest.raises(JitneyError, match="0xe2 at offset 2"):
        files.read_exactly(tmp_path / "a")


@pytest.mark.parametrize(
    "rows", [pandas.DataFrame({"text": ["a"]}), {"text": ["a"]}, {"a"}, "a", ["a.jsonl", "b.csv.gz"]]
)
def test_what_would_give_other_things_than_rows_is_refused(rows):
    with pytest.raises(JitneyError, match=r"pathlib\.Path"):
        inputs.check_rows(rows)


def test_a_files_name_is_not_taken_for_a_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text8").touch()
    for name in ("wiki.test.raw", "text8", "s3://bucket/a.jsonl.zst"):
        with pytest.raises(JitneyError, match="name of a file"):
            inputs.refuse_file_name(name)
    for text in ("See wiki.test.raw", "text9", ".", "/", "e.g.", "a\0b"):
        inputs.refuse_file_name(text)
