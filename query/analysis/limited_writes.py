"""Rewrites an UPDATE or a DELETE that has a LIMIT, which the pinned SQLite is built without.

Its ORDER BY and LIMIT move into a subquery that picks the rows by key, which is how other builds
run them.
"""

from collections.abc import Iterator
from dataclasses import replace

from quorlite.protocol.errors import SqlError
from quorlite.query.parse.statement import Statement
from quorlite.query.parse.syntax import change_target
from quorlite.query.parse.tokens import Kind, Tokens, find, quoted, walk
from quorlite.query.schema.model import DISABLED_COLLATION, SEQUENCE_TABLE, Relation


def without_limit(statement: Statement) -> Statement:
    """Cut ORDER BY and LIMIT off an UPDATE or a DELETE, so that SQLite can check the rest.

    Any other statement is returned as it is.
    """
    tokens = statement.tokens
    end = find(tokens, "ORDER", "LIMIT")
    if statement.verb not in ("UPDATE", "DELETE") or end == len(tokens):
        return statement
    if find(tokens, "LIMIT") == len(tokens):
        raise SqlError(f"ORDER BY without LIMIT on {statement.verb}")
    # In the subquery it would match a parenthesis of ours.
    if find(tokens, ")") < len(tokens):
        raise SqlError('near ")": syntax error')
    used = max(token.number for token in walk(tokens[:end]))
    return replace(
        statement,
        text=statement.text[: tokens[end].start],
        tokens=tokens[:end],
        parameters=statement.parameters[:used],
    )


def limited_by_subquery(statement: Statement, target: Relation | None) -> str:
    """Give SQL that does what the statement does. SQLite must have accepted `without_limit`.

    The one table that can be written and has no `target` is SQLite's own of sequences.
    """

    def spelled(tokens: Tokens) -> str:
        return _with_numbered_parameters(statement.text, tokens)

    end = find(statement.tokens, "ORDER", "LIMIT")
    tokens, limit = statement.tokens[:end], statement.tokens[end:]
    returning = find(tokens, "RETURNING")
    where = find(tokens[:returning], "WHERE")
    source, alias, hint = change_target(tokens[:where], statement.verb_place)
    condition = spelled(tokens[where + 1 : returning]) or "1"
    key = ", ".join(_identity(target, quoted(alias)))
    name = target.name if target else SEQUENCE_TABLE
    tables = f"main.{quoted(name)} AS {quoted(alias)} {spelled(tokens[hint:source])}"
    grouping = joining = ""
    if others := joined_tables(tokens[source:where]):
        several = find(others, "JOIN", ",") < len(others)
        tables += f", ({spelled(others)})" if several else f", {spelled(others)}"
        grouping, joining = f"GROUP BY {key}", f"AND ({condition})"
    chosen = f"SELECT {key} FROM {tables} WHERE {condition} {grouping} {spelled(limit)}"
    return (
        f"{spelled(tokens[:hint])} {spelled(tokens[source:where])} "
        f"WHERE ({key}) IN ({chosen}) {joining} {spelled(tokens[returning:])}"
    )


def joined_tables(assignments: Tokens) -> Tokens:
    """Give the FROM clause that follows SET, which `IS DISTINCT FROM` does not start."""
    for place, token in enumerate(assignments):
        if token.keyword == "FROM" and assignments[place - 1].keyword != "DISTINCT":
            return assignments[place + 1 :]
    return ()


def _identity(table: Relation | None, alias: str) -> Iterator[str]:
    """Give terms that tell any two rows apart, even two that share a primary key."""
    if table is None:
        yield f"{alias}.rowid"
        return
    collations = {part.slot: part.collation for part in table.key}
    for slot in table.identity:
        column = f"{alias}.{quoted(table.by_slot[slot].name)}"
        if slot == table.rowid_slot:
            yield column
        elif table.by_slot[slot].not_null and collations[slot] != DISABLED_COLLATION:
            yield f"{column} COLLATE {collations[slot]}"
        else:
            # A shard key may be NULL, which IN would never match.
            yield f"quote({column})"


def _with_numbered_parameters(text: str, tokens: Tokens) -> str:
    """Return a clause with its parameters numbered, so that it can be moved or repeated."""
    if not tokens:
        return ""
    parts: list[str] = []
    copied = tokens[0].start
    for token in walk(tokens):
        if token.kind is Kind.PARAMETER:
            parts += (text[copied : token.start], f"?{token.number}")
            copied = token.end
    return "".join([*parts, text[copied : tokens[-1].end]])
