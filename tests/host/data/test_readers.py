import gzip

import pyarrow
import pyarrow.parquet
import pytest

from jitney import JitneyError
from jitney.data import readers
from jitney.data.readers import read_records

TEXTS = ["NA", "null", 'She said, "café"; twice', "two\nlines", "a\u2028b\x85c\x0cd", " 007 "]
CSV = 'id,text\n0,NA\n1,null\n2,"She said, ""café""; twice"\n3,"two\nlines"\n4,a\u2028b\x85c\x0cd\n5," 007 "\n'


def read(folder, name, content, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_records(folder / name, **options))


def with_delimiter(delimiter):
    return "\n".join(line.replace(",", delimiter, 1) for line in CSV.split("\n"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CSV),
        ("bom.csv", "\ufeff" + CSV),
        ("crlf.csv", CSV.replace("\n", "\r\n")),
        ("cr.csv", CSV.replace("\n", "\r")),
        ("blanks.csv", "\n,\n" + CSV.replace("\n1,", "\n\n,\n1,") + "\n\n"),
        ("UPPER.CSV", CSV.replace("id,text", "ID,Text ")),
        ("semicolons.csv", with_delimiter(";")),
        ("declared.csv", "sep=;\n" + with_delimiter(";")),
        ("spaces.csv", with_delimiter(", ")),
        ("tabs.tsv", with_delimiter("\t")),
        ("unended.csv", CSV[:-1]),
        ("packed.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_table_gives_its_cells_as_typed_however_it_was_saved(tmp_path, name, content):
    found = [(record.get("id"), record.get("text"), record.problem) for record in read(tmp_path, name, content)]
    assert found == [(str(index), text, None) for index, text in enumerate(TEXTS)]


def test_one_column_needs_no_quotes(tmp_path):
    found = read(tmp_path, "a.csv", 'text\nyes, no\n"a; b"\n')
    assert [record.fields for record in found] == [{"text": "yes, no"}, {"text": "a; b"}]


def test_lines_are_counted_as_an_editor_counts_them(tmp_path):
    assert [record.line for record in read(tmp_path, "a.csv", "\n" + CSV)] == [3, 4, 5, 6, 8, 9]
    for name, content in {
        "a.txt": "\ufeffa\u2028b\r\n\r\n c",
        "a.jsonl": '\ufeff{"text":"a\u2028b"}\r\n\n{"Text":" c"}',
    }.items():
        assert [(r.line, r.get("text")) for r in read(tmp_path, name, content)] == [(1, "a\u2028b"), (3, " c")]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_must_be_named(tmp_path, encoding):
    content = "café\n".encode(encoding)
    assert "--encoding" in read(tmp_path, "a.txt", content)[0].problem
    assert [record.fields for record in read(tmp_path, "a.txt", content, encoding=encoding)] == [{"text": "café"}]


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.jsonl", '\n{"text": \n{"text": "ok"}', "not JSON"),
        ("a.jsonl", "\n" + "[" * 100_000 + '\n{"text": "ok"}', "not JSON"),
        ("a.jsonl", '\n["a"]\n{"text": "ok"}', "not an object"),
        ("a.csv", "id,text\n1,yes, no\n2,ok", "3 cells"),
        ("a.csv", "text,id\nhalf\nok,2", "1 cells"),
        ("a.tsv", 'id\ttext\n1\t"Yes," she said\n2\tok', "quotes"),
    ],
    ids=range(6),
)
def test_a_bad_row_is_reported_and_the_next_is_read(tmp_path, name, content, problem):
    bad, good = read(tmp_path, name, content)
    assert (bad.line, good.get("text"), good.problem) == (2, "ok", None)
    assert problem in bad.problem


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'id,text\n1,"open\n2,b\n3,c\n', "line 2: a cell that starts with"),
        ("a.csv", "text,Text\na,b\n", "two columns named"),
        ("a.xlsx", "PK", "--format"),
        ("a.parquet", "text\na\n", "as Parquet"),
        ("a.txt.gz", "plain", "cannot read"),
        ("a.txt", "a\n" + "b" * 200, "line 2: the line is longer"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_read_is_refused(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(readers, "LONGEST_LINE", 100)
    with pytest.raises(JitneyError, match=message):
        read(tmp_path, name, content)


def test_parquet_keeps_its_types(tmp_path):
    rows = [{"id": index, "text": text, "tokens": [index, 2]} for index, text in enumerate(TEXTS)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=4)
    assert [record.fields for record in read_records(tmp_path / "a.parquet")] == rows
