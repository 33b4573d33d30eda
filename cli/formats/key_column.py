"""Finds each row's key, and refuses a row whose key is missing or already used."""

from collections.abc import Iterable, Iterator
from contextlib import closing

import apsw

from quorlite.cli.common.exact_json import Number
from quorlite.cli.common.terminal import quoted
from quorlite.cli.formats.headings import heading_for
from quorlite.cli.formats.rows import BadFile, FileRow
from quorlite.nodes.sqlite import connect

_COLUMNS_NAMED = 12


def keyed(rows: Iterable[FileRow], column: str) -> Iterator[tuple[str, FileRow]]:
    """Yield each row with its value in `column`. Raise BadFile if that is empty or repeated."""
    # The empty name opens a temporary database, which spills to disk and deletes itself.
    with closing(connect("")) as seen:
        seen.execute("BEGIN")
        seen.execute("CREATE TABLE seen (key TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
        for row in rows:
            key = _key_of(row, column)
            try:
                seen.execute("INSERT INTO seen VALUES (?, ?)", (key, row.line))
            except apsw.ConstraintError:
                line = seen.execute("SELECT line FROM seen WHERE key = ?", (key,)).get
                raise BadFile(
                    row.line,
                    f"the key {quoted(key)} is also on line {line}; "
                    "choose a --key column whose values are unique.",
                ) from None
            yield key, row


def _key_of(row: FileRow, column: str) -> str:
    heading = heading_for(column, row.fields)
    if heading is None:
        raise BadFile(row.line, _explain_absence(column, list(row.fields)))
    match row.fields[heading]:
        case Number(text):
            return text
        case str(text) if text.strip():
            return text
        case str() | None:
            raise BadFile(row.line, f"the key column {quoted(column)} is empty.")
    raise BadFile(row.line, f"the key column {quoted(column)} is neither text nor a number.")


def _explain_absence(column: str, columns: list[str]) -> str:
    reason = f"the row has no key column {quoted(column)}"
    for other in columns:
        if other.casefold() == column.casefold():
            return f"{reason}; give --key as the file spells it, {quoted(other)}."
    if len(columns) == 1:
        return (
            f"{reason}, only {quoted(columns[0])}; "
            "a title above the header needs --skip-lines, and another separator --delimiter."
        )
    names = ", ".join(quoted(name) for name in columns[:_COLUMNS_NAMED]) or "none"
    return f"{reason}; it has {names}{' and more' if len(columns) > _COLUMNS_NAMED else ''}."
