"""Each environment variable is declared once, and the manual lists exactly those."""

import re
from pathlib import Path

import pytest

from poprep_collectives import settings

DECLARED = [x for x in vars(settings).values() if isinstance(x, settings.Setting)]


def test_the_manual_s_tables_list_the_declared_variables():
    rows = re.findall(r"^\| (`POP.*?) \|", (Path(__file__).parents[1] / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(name for row in rows for name in re.findall(r"`(\w+)`", row)) == sorted(x.name for x in DECLARED)


@pytest.mark.parametrize("text, number", [(" 7 ", 7), ("", 3), ("  ", 3)])
def test_spaces_are_dropped_and_a_blank_value_means_the_default(monkeypatch, text, number):
    monkeypatch.setenv("SOME_COUNT", text)
    assert settings.Setting("SOME_COUNT", "3").number(ValueError) == number


@pytest.mark.parametrize("text", ["0", "9", "-1", "2.5", "many"])
def test_a_bad_number_is_refused_with_the_range(monkeypatch, text):
    monkeypatch.setenv("SOME_COUNT", text)
    with pytest.raises(ValueError, match=f"SOME_COUNT is '{text}'. Set it to a whole number from 1 to 8"):
        settings.Setting("SOME_COUNT").number(ValueError, 1, 8)
