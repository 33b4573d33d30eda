"""Finds each row's key, and refuses a row whose key is missing or already used."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import count

from quorlite.cli.common.exact_json import Number
from quorlite.cli.common.terminal import quoted
from quorlite.cli.formats.headings import heading_for
from quorlite.cli.formats.rows import BadFile, FileRow, RowRun
from quorlite.nodes.bulk_insert import insert_rows
from quorlite.nodes.sqlite import connect

_COLUMNS_NAMED = 12


def keyed(runs: Iterable[RowRun], column: str) -> Iterator[tuple[Sequence[str], RowRun]]:
    """Yield each run with its values in `column`. Raise BadFile if one is empty or repeated."""
    # The empty name opens a temporary database, which spills to disk and deletes itself.
    with closing(connect("")) as seen:
        seen.execute("BEGIN; CREATE TABLE seen (key TEXT PRIMARY KEY, line, number) WITHOUT ROWID")
        for run in runs:
            keys, fault = _keys_of(run, column)
            before = seen.total_changes()
            numbered = list(zip(keys, run.lines, count(before), strict=False))
            insert_rows(seen, "seen", numbered, "INSERT OR IGNORE")
            for key, line, number in numbered if seen.total_changes() < before + len(keys) else ():
                first = seen.execute("SELECT line, number FROM seen WHERE key = ?", (key,)).get
                if first[1] != number:
                    raise BadFile(
                        line,
                        f"the key {quoted(key)} is also on line {first[0]}; "
                        "choose a --key column whose values are unique.",
                    )
            if fault:
                raise fault
            yield keys, run


def _keys_of(run: RowRun, column: str) -> tuple[Sequence[str], BadFile | None]:
    """Return a run's keys as far as the first row that has none, and that row's fault."""
    cells = run.columns.get(heading_for(column, run.columns) or column, [None])
    if set(map(type, cells)) == {str} and all(map(str.strip, cells)):
        return cells, None
    keys: list[str] = []
    try:
        for row in run.rows():
            keys.append(_key_of(row, column))
    except BadFile as fault:
        return keys, fault
    return keys, None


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
