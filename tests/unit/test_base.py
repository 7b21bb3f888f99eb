"""Masking, tables and the terminal's question."""

import pytest

from seatrial.base.console import confirm
from seatrial.base.errors import first_line, quoted
from seatrial.base.masking import MASK, Mask, masked_data
from seatrial.base.tables import table


@pytest.mark.parametrize(
    ("secrets", "text", "masked"),
    [
        (["0" * 22 + "XYZ123"], "key " + "0" * 22 + "XYZ123.", "key [secret]."),
        (["ab-hunter2hunter3-tail", "hunter2hunter3"], "ab-hunter2hunter3-tail", "[secret]"),
        (["first-secret-shared", "secret-shared-second"], "first-secret-shared-second", "[secret]"),
        (["first-secret", "second-secret"], "first-secretsecond-secret", "[secret][secret]"),
        (["cut-in-its-middle"], "cut-in-its-m... cut-in", "[secret]... cut-in"),
    ],
)
def test_no_part_of_a_secret_is_left_where_secrets_repeat_or_overlap(secrets, text, masked):
    assert Mask(secrets)(text) == masked


def test_a_table_shows_text_as_it_is_and_rounds_by_size():
    rows = table(["cell"], [["model:b:8"], ["[red]"], [-1234.56], [-12.34]]).split()[2:]
    assert rows == ["model:b:8", "[red]", "-1235", "-12.3"]


def test_a_closed_stdin_is_asked_nothing(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", None)
    confirm("Stop the lanes?")
    assert capsys.readouterr().err == ""


def test_an_error_without_text_is_named_by_its_type():
    assert (first_line(OSError("\nNo route.\nMore")), first_line(TimeoutError())) == ("No route.", "TimeoutError")


def test_a_secret_in_a_message_is_masked_where_the_message_is_a_key():
    counted = {"errors": {"bad key swordfish-1234": 2}, 7: "swordfish-1234"}
    masked = masked_data(counted, Mask(["swordfish-1234"]))
    assert masked == {"errors": {f"bad key {MASK}": 2}, 7: MASK}


@pytest.mark.parametrize(
    ("value", "shown"),
    [("Paris", "'Paris'"), ("Paris is a city", "'Paris...'"), ([1] * 9, "[1, 1,...]"), (10**12, "1000000...")],
)
def test_a_value_that_is_cut_says_so_and_keeps_its_closing_quote(value, shown):
    assert quoted(value, 10) == shown
