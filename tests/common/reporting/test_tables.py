import csv

import pytest
from markdown_it import MarkdownIt

from common.reporting.tables import markdown_table, write_csv


def test_columns_are_aligned():
    assert markdown_table([{"run": "tim_b4", "loss": 0.123456}, {"run": "猫", "loss": 12345.6, "steps": 4}]) == (
        "| run    |   loss |   steps |\n"
        "|:-------|-------:|--------:|\n"
        "| tim_b4 | 0.1235 |         |\n"
        "| 猫     |  12346 |       4 |"
    )
    assert markdown_table([]) == ""


def test_text_survives_a_markdown_renderer():
    texts = ["a|b", "pairs('*_n.png', '*.png')", "<b>x</b>", "[a](b)", "_x_ __y__", "`c`", "&amp;", "~~a~~", "a\\b"]
    tokens = MarkdownIt("js-default", {"html": True}).parse(markdown_table([{"_name_": text} for text in texts]))
    cells = [[(part.type, part.content) for part in token.children] for token in tokens if token.type == "inline"]
    assert cells == [[("text", text)] for text in ["_name_", *texts]]


@pytest.mark.parametrize("text", ["007", "1e5", "1.50", "1,000", "nan", "True"])
def test_text_that_looks_like_a_number_stays_text(text):
    assert markdown_table([{"run": text}]).splitlines()[2].strip("| ") == text


def test_control_characters_are_spelled_out():
    assert markdown_table([{"run": "a\nb\x1b[2J"}]).splitlines()[2] == r"| a\nb\x1b\[2J |"


def test_csv_keeps_numbers_and_holds_no_formula(tmp_path):
    write_csv([{"=run": "=1+1", "kid": -0.123456789}, {"=run": 'é, "b"\n', "note": "\t@x"}], tmp_path / "x.csv")
    with open(tmp_path / "x.csv", newline="", encoding="utf-8") as file:
        lines = list(csv.reader(file))
    assert lines == [["'=run", "kid", "note"], ["'=1+1", "-0.123456789", ""], ['é, "b"\n', "", "'\t@x"]]
