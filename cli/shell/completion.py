"""Completes commands, file names, tables, columns and keywords at the prompt."""

import re
from collections.abc import Iterable
from contextlib import suppress

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document

from quorlite import Database, QuorliteError
from quorlite.cli.common.terminal import printable
from quorlite.cli.shell.dot_commands import DOT_COMMANDS

_KEYWORDS = """
    ALTER ANALYZE BEGIN BETWEEN COLUMN COMMIT CONFLICT CREATE DEFAULT DELETE DISTINCT DROP EXCEPT
    EXISTS EXPLAIN FROM GROUP HAVING INDEX INSERT INTEGER INTERSECT INTO JOIN LEFT LIKE LIMIT
    MATERIALIZED NULL OFFSET ORDER PRAGMA PRIMARY RECURSIVE REFERENCES REGEXP RELEASE RENAME REPLACE
    RETURNING ROLLBACK SAVEPOINT SELECT TABLE UNION UNIQUE UPDATE USING VALUES VIEW WHERE WITH
"""
_NAME_SO_FAR = re.compile(r'(?:(?<!\w)(\w+)"?\.)?(?<!\w)("?(\w*))\Z')
_BEFORE_TABLE = re.compile(r"(\b(FROM|JOIN|INTO|UPDATE|TABLE|VIEW)|^\.\w+)\s+\Z", re.IGNORECASE)
_FILE_SO_FAR = re.compile(r"\.(?:read|import)\s+(\S*)")


class ShellCompleter(Completer):
    """Suggests completions for the word before the cursor, from a cached copy of the schema."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._columns: dict[str, list[str]] | None = None

    def forget_schema(self) -> None:
        self._columns = None

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        before = document.text_before_cursor
        if file := _FILE_SO_FAR.fullmatch(before):
            paths = PathCompleter(expanduser=True).get_completions(Document(file[1]), event)
            return [path for path in paths if path.text.isprintable()]
        if re.fullmatch(r"\.\w*", before):
            return [Completion(n, -len(before)) for n in DOT_COMMANDS if n.startswith(before)]
        found = _NAME_SO_FAR.search(before)
        if not found:
            return []
        qualifier, typed, prefix = found.groups()
        wants_table = _BEFORE_TABLE.search(before[: found.start()])
        names = list(self._schema()) if wants_table else self._names(document.text, qualifier)
        choices = {_spelled(name): name for name in names if name == printable(name)}
        if prefix == typed != "" and not qualifier and not wants_table:
            keywords = _KEYWORDS.lower() if prefix.islower() else _KEYWORDS
            choices = {**choices, **{word: word for word in keywords.split()}}
        return [
            Completion(spelling, -len(typed))
            for spelling, name in choices.items()
            if name.lower().startswith(prefix.lower())
        ]

    def _names(self, text: str, qualifier: str | None) -> list[str]:
        """Return the columns of the tables that the statement names, or else of all tables."""
        columns = self._schema()
        alias = rf"""["\]`]?\s+(AS\s+)?{qualifier}""" if qualifier else ""
        meant = [
            table
            for table in columns
            if table.lower() == (qualifier or "").lower()
            or re.search(rf"(?<!\w){re.escape(table)}{alias}(?!\w)", text, re.IGNORECASE)
        ]
        names = [column for table in meant or columns for column in columns[table]]
        return names if qualifier else [*names, *columns]

    def _schema(self) -> dict[str, list[str]]:
        """Return the columns of each table and view.

        They are read outside the open transaction, so that a Tab takes no lock and cannot end it.
        """
        if (columns := self._columns) is None:
            columns = {}
            # A view over a dropped table fails the second query, and must not hide the tables.
            with suppress(QuorliteError):
                for kind in ("table", "view"):
                    for table, column in self._database.sql(
                        "SELECT m.name, c.name FROM quorlite_schema m, pragma_table_xinfo(m.name) c"
                        " WHERE m.type = ? ORDER BY m.name, c.cid",
                        [kind],
                    ).rows:
                        columns.setdefault(table, []).append(column)
            self._columns = columns
        return columns


def _spelled(name: str) -> str:
    """Return a name as it must be typed, in quotes if it needs them."""
    plain = name.isidentifier() and name.upper() not in _KEYWORDS.split()
    return name if plain else '"' + name.replace('"', '""') + '"'
