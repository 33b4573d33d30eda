"""Run a folder of sqllogictest files on a cluster.

python bench/sqllogictest.py FOLDER

Each record also runs on one SQLite, and the cluster must give its values, types, column names and
errors. SQLite's answer is in turn held against the file's. Where those two differ, SQLite is right.
"""

import hashlib
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import apsw
import click
from clusters import cluster_and_sqlite, simulator_option
from twins import STRATEGIES, Answer, Difference, Twins

from quorlite.protocol.answers.plan import Strategy
from quorlite.protocol.sql_values import SqlValue

ENGINE = "sqlite"
_HASHED = re.compile(r"\d+ values hashing to [0-9a-f]{32}")
_FORMATS = {"I": "CAST(? AS INTEGER)", "R": "printf('%.3f', ?)", "T": "CAST(? AS TEXT)"}


@dataclass(frozen=True)
class Record:
    line: int
    # Such as ["query", "IT", "rowsort"] or ["statement", "ok"].
    header: list[str]
    sql: str
    expected: list[str]

    @property
    def is_query(self) -> bool:
        return self.header[0] == "query"

    @property
    def sorting(self) -> str:
        return self.header[2] if len(self.header) > 2 else "nosort"


def records(path: Path) -> Iterator[Record]:
    for block in _blocks(path):
        applies = True
        while (header := block[0][1].split())[0] in ("skipif", "onlyif"):
            applies &= (header[1] == ENGINE) == (header[0] == "onlyif")
            del block[0]
        if not applies or header[0] == "hash-threshold":
            continue
        if header[0] == "halt":
            return
        if header[0] not in ("query", "statement"):
            raise click.ClickException(f"{path}:{block[0][0]}: unknown record {header[0]!r}")
        body = [text for _, text in block[1:]]
        end = body.index("----") if "----" in body else len(body)
        yield Record(block[0][0], header, "\n".join(body[:end]), body[end + 1 :])


def _blocks(path: Path) -> Iterator[list[tuple[int, str]]]:
    block: list[tuple[int, str]] = []
    for number, line in enumerate([*path.read_text().splitlines(), ""], 1):
        if line.strip() and not line.startswith("#"):
            block.append((number, line))
        elif block and not line.strip():
            yield block
            block = []


def matches_file(record: Record, answer: Answer, sqlite: apsw.Connection) -> bool:
    if not record.is_query:
        return (answer.error is None) == (record.header[1] == "ok")
    types = record.header[1]
    if answer.error or len(answer.columns) != len(types):
        return False
    rows = [[_shown(*cell, sqlite) for cell in zip(row, types, strict=True)] for row in answer.rows]
    if record.sorting == "rowsort":
        rows.sort()
    values = [value for row in rows for value in row]
    if record.sorting == "valuesort":
        values.sort()
    if record.expected and _HASHED.fullmatch(record.expected[0]):
        digest = hashlib.md5("".join(f"{value}\n" for value in values).encode()).hexdigest()
        values = [f"{len(values)} values hashing to {digest}"]
    return values == record.expected


def _shown(value: SqlValue, kind: str, sqlite: apsw.Connection) -> str:
    if value is None:
        return "NULL"
    (converted,) = sqlite.execute(f"SELECT {_FORMATS[kind]}", (value,)).fetchone()
    return re.sub(r"[^ -~]", "@", str(converted)) or "(empty)"


def run_file(path: Path, twins: Twins, strategy: Strategy | None) -> Counter[str]:
    counts: Counter[str] = Counter()
    for record in records(path):
        counts["queries" if record.is_query else "statements"] += 1
        ordered = record.sorting == "nosort"
        try:
            answer = twins.check(record.sql, ordered=ordered, strategies=[strategy])
        except Difference as difference:
            counts["failed"] += 1
            click.echo(f"{path.name}:{record.line}: {difference}\n")
        else:
            counts["overruled"] += not matches_file(record, answer, twins.sqlite)
    twins.drop_everything()
    return counts


def _summary(counts: Counter[str]) -> str:
    return (
        f"{counts['queries']:,} queries, {counts['statements']:,} statements, "
        f"{counts['failed']:,} failed, {counts['overruled']:,} where SQLite differs from the file"
    )


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--strategy", type=click.Choice(STRATEGIES[1:]), help="Force this join strategy.")
@simulator_option
def main(folder: Path, strategy: Strategy | None, simulator: bool) -> None:
    paths = sorted(folder.rglob("*.test")) if folder.is_dir() else [folder]
    if not paths:
        raise click.ClickException(f"{folder} has no .test files.")
    total: Counter[str] = Counter()
    with cluster_and_sqlite(simulator) as twins:
        for path in paths:
            started = time.monotonic()
            counts = run_file(path, twins, strategy)
            click.echo(f"{path.name}: {_summary(counts)} ({time.monotonic() - started:.0f} s)")
            total += counts
        click.echo(f"In all: {_summary(total)}. {twins.strategies_used()}")
    sys.exit(bool(total["failed"]))


if __name__ == "__main__":
    main()
