import sqlite3

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quorlite.cli.shell.splitter import ScriptEntry, Splitter, lines_of

PIECES = [
    *[
        ";",
        "; ",
        "\n",
        " ",
        "'",
        '"',
        "`",
        "[",
        "]",
        "--",
        "/*",
        "*/",
        "-",
        "/",
        "*",
        "x",
        "é",
        "\v",
    ],
    *["create ", "TEMP ", "trigger ", "CREATE TRIGGER ", "end", "; END;", "explain "],
]


def entries(text):
    splitter = Splitter()
    return [entry for line in lines_of(text) for entry in splitter.feed(line)], splitter


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_statements_end_where_sqlite_says(text):
    text = "x;" + text
    found, splitter = entries(text)
    # Versions of SQLite differ on a last `--` comment that no line break ends.
    assert splitter.unfinished != sqlite3.complete_statement(text + "\n")
    for entry in found:
        ends = [n for n in range(len(entry.text) + 1) if sqlite3.complete_statement(entry.text[:n])]
        assert ends == [len(entry.text)]


def test_entries_know_their_place():
    found, splitter = entries("-- a;\n.mode csv\nSELECT ';\n.quit'; /* ; */ SELECT 2;;\nget k\nEND")
    assert [*found, *splitter.finish()] == [
        ScriptEntry(".mode csv", 2, 1, is_command=True),
        ScriptEntry("SELECT ';\n.quit';", 3, 1),
        ScriptEntry("SELECT 2;", 4, 17),
        ScriptEntry("get k", 5, 1, is_command=True),
        ScriptEntry("END", 6, 1),
    ]


@pytest.mark.parametrize(
    ("text", "is_command"),
    [
        ("delete from/a\n", True),
        ('DELETE "from"\n', True),
        ("delete from t;", False),
        ("DELETE FROM\nt;", False),
        ("DELETE \r\nFROM t;", False),
        ("DELETE /* all */ FROM[t];", False),
    ],
)
def test_delete_is_a_key_command_only_with_a_key(text, is_command):
    [entry], _ = entries(text)
    assert entry.is_command is is_command


def test_a_text_full_of_semicolons_is_one_statement():
    text = "SELECT '" + ";\n" * 100_000 + "';"
    assert entries(text)[0] == [ScriptEntry(text, 1, 1)]
