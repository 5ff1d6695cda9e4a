import bz2
import gzip
import lzma
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from jitney import JitneyError
from jitney.data import readers
from jitney.data.inputs import find
from jitney.data.readers import read_records

TEXTS = ["NA", "null", 'She said, "café"; twice', "two\nlines", "a\u2028b\x85c\x0cd", " 007 "]
CSV = 'id,text\n0,NA\n1,null\n2,"She said, ""café""; twice"\n3,"two\nlines"\n4,a\u2028b\x85c\x0cd\n5," 007 "\n'


def read(folder, name, content, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_records(folder / name, **options))


def texts(records):
    return [record.text("text") for record in records]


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


SWALLOWING = 'id\ttext\n1\t"Hello\n2\tthere\n3\tis 5"\n'


def test_a_quote_that_swallows_rows_of_a_tsv_is_refused_and_either_reading_can_be_chosen(tmp_path):
    with pytest.raises(JitneyError, match=r"line 2: .* runs on to line 4.*--format tsv-unquoted"):
        read(tmp_path, "a.tsv", SWALLOWING)
    assert texts(read(tmp_path, "a.tsv", SWALLOWING, format="tsv-unquoted")) == ['"Hello', "there", 'is 5"']
    for options in ({"format": "csv"}, {"format_1": True}):
        assert texts(read(tmp_path, "a.tsv", SWALLOWING, **options)) == ["Hello\n2\tthere\n3\tis 5"]


def test_quotes_taken_off_a_tsv_cell_are_pointed_out_unless_the_header_has_them(tmp_path, caplog):
    assert texts(read(tmp_path, "a.tsv", '"id"\t"text"\n1\t"Go."\n')) == ["Go."] and not caplog.text
    assert texts(read(tmp_path, "a.tsv", 'id\ttext\n1\t"Go."\n2\t"No."\n')) == ["Go.", "No."]
    assert caplog.text.count("tsv-unquoted") == 1


def test_a_repeated_header_is_not_a_row(tmp_path, caplog):
    joined = "id,text\n1,a\n\ufeffID,Text\n2,text\n"
    assert texts(read(tmp_path, "a.csv", joined)) == ["a", "text"] and "repeats its header" in caplog.text
    assert texts(read(tmp_path, "a.csv", joined, format_1=True)) == ["a", "Text", "text"]
    with pytest.raises(JitneyError, match=r"line 3: .*another order"):
        read(tmp_path, "a.csv", "id,text\n1,a\ntext,id\nb,2\n")


def test_a_field_that_comes_twice_is_not_dropped(tmp_path):
    assert "two fields named 'text'" in read(tmp_path, "a.jsonl", '{"text": "a", "text": "b"}')[0].problem
    pyarrow.parquet.write_table(pyarrow.table([["a"], ["b"]], ["text", "text"]), tmp_path / "a.parquet")
    with pytest.raises(JitneyError, match="two columns named 'text'"):
        list(read_records(tmp_path / "a.parquet"))


def test_json_that_is_read_as_text_for_its_name_is_pointed_out(tmp_path, caplog):
    read(tmp_path, "part-0", '{"text": "a"}\n', format="text")
    assert not caplog.text
    read(tmp_path, "part-0", '{"text": "a"}\n')
    assert "--format jsonl" in caplog.text


@pytest.mark.parametrize(
    ("suffix", "pack"),
    {"gz": gzip.compress, "zst": zstandard.compress, "bz2": bz2.compress, "xz": lzma.compress}.items(),
)
def test_a_packed_file_is_read_to_its_last_part_and_refused_if_cut_short(tmp_path, suffix, pack):
    packed = pack(b"one\n") + pack(b"two\nthree\n")
    assert texts(read(tmp_path, f"a.txt.{suffix}", packed)) == ["one", "two", "three"]
    for cut in (packed[:-3], b""):
        with pytest.raises(JitneyError, match=f"cannot read .*a.txt.{suffix}"):
            read(tmp_path, f"a.txt.{suffix}", cut)


def test_no_file_of_an_archive_is_passed_over(tmp_path):
    for count, name in enumerate("ab", 1):
        with zipfile.ZipFile(tmp_path / "all.txt.zip", "a") as archive:
            archive.writestr(f"{name}.txt", name)
        if count == 1:
            assert texts(read_records(tmp_path / "all.txt.zip")) == ["a"]
    with pytest.raises(JitneyError, match="holds 2 files"):
        list(read_records(tmp_path / "all.txt.zip"))
    assert [texts(read_records(file)) for file in find([f"zip://*.txt::{tmp_path}/all.txt.zip"])] == [["a"], ["b"]]


@pytest.mark.parametrize("writer", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
def test_arrow_is_read_in_both_its_formats_with_nested_fields(tmp_path, writer):
    table = pyarrow.Table.from_pylist([{"Meta": {"body": str(index)}, "a.b": 1} for index in range(600)])
    with writer(tmp_path / "a.arrow", table.schema) as file:
        file.write_table(table, max_chunksize=300)
    found = list(read_records(tmp_path / "a.arrow"))
    assert [(row.line, row.text("meta.body"), row.get("a.b")) for row in found] == [(n, str(n), 1) for n in range(600)]
    with pytest.raises(JitneyError, match=r"a\.arrow, row 0: the row has no field 'meta\.title'"):
        found[0].text("meta.title")
