"""Joins a run of plain INSERTs into one of many rows, which locks its rows in a single round."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from quorlite._wire.requests import Op
from quorlite.protocol.sql_lexer import (
    BLOB,
    NUMBER,
    QUOTED,
    STRING,
    WORD,
    parameters_in,
    replace_parameters,
)

# A node keeps a statement compiled only if it is under 16 KiB.
MERGED_CHARACTERS = 14_000

# These match whole clauses at once. A loop over tokens would slow down the loading of a dump.
_NAME = rf"(?:{WORD}|{QUOTED}|{STRING})"
_HEAD = re.compile(
    rf"\s*+(?:INSERT(?:\s++OR\s++\w++)?|REPLACE)\s++INTO\s*+{_NAME}\s*+"
    rf"(?:\((?:{_NAME}|[\s,])*+\)\s*+)?VALUES\s*+(?=\()",
    re.IGNORECASE,
)
_STRING_OR_BLOB = re.compile(f"{BLOB}|{STRING}")
# This matches rows of constants and parameters, once their strings and blobs are replaced by zeros.
# Anything else might read a table, or be a clause after the rows.
_CONSTANTS = re.compile(
    rf"(?:[\s(),+]|-(?!-)|{NUMBER}|\?(?!\d)|:\w++|(?:NULL|TRUE|FALSE|replace|char|unistr)\b)*+",
    re.IGNORECASE,
)


class _Insert(NamedTuple):
    """Holds an INSERT of constant rows, cut where its rows begin."""

    head: str
    rows: str  # Every parameter in it is spelled `?`.
    names: tuple[str | None, ...]


def merged(ops: Sequence[Op]) -> list[Op]:
    """Return ops with the same effect, in which neighbouring INSERTs into one table are joined.

    The last op is never joined, so that a `changes()` after it counts only its rows.
    """
    inserts = [(op, *_bound(op)) for op in ops[:-1]]
    joined: list[Op] = []
    for head, run in groupby(inserts, lambda entry: entry[1] and entry[1].head):
        if head:
            joined += _join(head, [(insert.rows, values) for _, insert, values in run if insert])
        else:
            joined += [op for op, _, _ in run]
    return [*joined, ops[-1]]


def _join(head: str, parts: list[tuple[str, list[Any]]]) -> Iterator[Op]:
    """Yield INSERTs that have all these rows, each up to about `MERGED_CHARACTERS` long."""
    start = characters = 0
    for end, (rows, _) in enumerate(parts, 1):
        characters += len(rows)
        if end == len(parts) or characters + len(parts[end][0]) > MERGED_CHARACTERS:
            yield {
                "op": "sql",
                "sql": head + ",".join(rows for rows, _ in parts[start:end]),
                "params": [value for _, values in parts[start:end] for value in values],
                "separate_rows": True,
            }
            start, characters = end, 0


def _bound(op: Op) -> tuple[_Insert | None, list[Any]]:
    """Return an op's INSERT and its parameters in order, or None if it cannot be joined.

    Parameters that do not fit their statement are left for the node to refuse.
    """
    insert, params = _parsed(op["sql"]), op.get("params", [])
    if insert and isinstance(params, list) and insert.names == (None,) * len(params):
        return insert, params
    if insert and isinstance(params, dict) and all(name in params for name in insert.names):
        return insert, [params[name] for name in insert.names]
    return None, []


@lru_cache(maxsize=1)
def _parsed(sql: str) -> _Insert | None:
    """Cut up an INSERT whose rows are only constants and parameters, or else return None."""
    head = _HEAD.match(sql)
    if not head:
        return None
    rows = sql[head.end() :].rstrip("; \t\r\n")
    bare = _STRING_OR_BLOB.sub("0", rows)
    if not (_CONSTANTS.fullmatch(bare) and bare[-1] == ")" and bare.count("(") == bare.count(")")):
        return None
    if ":" not in bare:
        return _Insert(head[0], rows, (None,) * bare.count("?"))
    names = tuple(spelling[1:] or None for _, spelling, _ in parameters_in(rows))
    return _Insert(head[0], replace_parameters(rows, lambda *_: "?"), names)
