"""The receipt of `jitney.score`."""

import jitney
from support.sessions import tiny

ROWS = ["A plain text.", {"context": "2 + 2 =", "continuation": " 4"}]


def test_rows_reproduce_and_changed_ones_are_named():
    scored = jitney.score(tiny(), ROWS)
    assert jitney.reproduce(scored, text=ROWS).identical
    changed = jitney.reproduce(scored, text=["A plain test.", ROWS[1]])
    assert not changed.same_numbers and "scored.ids" in [difference.name for difference in changed.differences]


def test_a_file_is_read_again_as_it_was(tmp_path):
    (path := tmp_path / "rows.dat").write_text("text\ncafé\nthé\n", "cp1252")
    assert jitney.reproduce(jitney.score(tiny(), path, format="csv", encoding="cp1252"), text=path).identical


def test_a_receipt_that_does_not_say_how_its_rows_were_read_still_opens():
    receipt = jitney.score(tiny(), ROWS).receipt
    del receipt["input"]
    assert jitney.reproduce(receipt, text=ROWS).identical
