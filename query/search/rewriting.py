"""Adapts a statement's text to a database in which virtual tables stand in front of the real ones.

A query just runs there. An UPDATE or a DELETE becomes two statements: a query that finds its rows
in the virtual table, and the write itself, on a real table into which those rows have been loaded.
"""

from collections.abc import Collection, Iterator
from itertools import pairwise

from quorlite.nodes.functions.table import RANDOM_NAMES
from quorlite.protocol.errors import Unsupported
from quorlite.query.analysis.analyzer import is_plain
from quorlite.query.analysis.compile import names_reached
from quorlite.query.analysis.limited_writes import joined_tables
from quorlite.query.analysis.rowids import insertion_of
from quorlite.query.parse import syntax
from quorlite.query.parse.definition_text import Edit, edited
from quorlite.query.parse.statement import LockWait, Statement, parse
from quorlite.query.parse.tokens import (
    Kind,
    Tokens,
    find,
    is_query,
    quoted,
    source_text,
    walk,
)
from quorlite.query.schema.model import Relation, Schema
from quorlite.query.search.columns import HANDLE
from quorlite.query.search.database import CHOSEN
from quorlite.query.search.exceptions import has_subquery
from quorlite.query.search.known_rows import NeedsBulk
from quorlite.query.search.virtual_tables import SKIPPING


def on_virtual_tables(statement: Statement, schema: Schema) -> str:
    """Return a statement's text with every table virtual, and its parameters numbered."""
    tokens = list(walk(statement.tokens))
    edits = {edit.start: edit for edit in _name_edits(tokens, schema)}
    queries = [statement.tokens, *(token.items for token in tokens if is_query(token))]
    stored = schema.relations.keys() - {name for q in queries for name in syntax.take_with(q)[0]}
    for clause in statement.locking:
        if clause.wait is LockWait.SKIP_LOCKED:
            edits.update(
                (edit.start, edit) for edit in _skipping_edits(clause.query, stored, clause.only)
            )
    for token in tokens:
        if token.kind is Kind.PARAMETER:
            edits[token.start] = Edit(token.start, token.end, f"?{token.number}")
    return edited(statement.text, edits.values())


def insert_into_real_table(text: str, target: Relation) -> str:
    statement = parse(insertion_of(parse(text), target).text)
    tokens = statement.tokens
    start = statement.verb_place + find(tokens[statement.verb_place :], "INTO") + 1
    return edited(statement.text, [_to_real_table(tokens[start:])])


def finder_and_change(text: str, target: Relation, schema: Schema) -> tuple[str, str]:
    """Return a query for the handles of the rows that a write changes, and the write on those."""
    statement = parse(text)

    def spelled(tokens: Tokens) -> str:
        return source_text(statement.text, tokens)

    end = find(statement.tokens, "ORDER", "LIMIT")
    tokens, limit = statement.tokens[:end], statement.tokens[end:]
    returning = find(tokens, "RETURNING")
    where = find(tokens[:returning], "WHERE")
    source, alias, _ = syntax.change_target(tokens[:where], statement.verb_place)
    start = syntax.change_target_start(tokens, statement.verb_place)
    condition, others = tokens[where + 1 : returning], joined_tables(tokens[source:where])
    tables, handle = f"temp.{quoted(target.name)} AS {quoted(alias)}", f"{quoted(alias)}.{HANDLE}"
    if others:
        several = find(others, "JOIN", ",") < len(others)
        tables += f", ({spelled(others)})" if several else f", {spelled(others)}"
    finder = (
        f"{spelled(tokens[: statement.verb_place])} SELECT {handle} FROM {tables} "
        f"WHERE {spelled(condition) or 1} {f'GROUP BY {handle}' * bool(others and limit)} "
        f"{spelled(limit)}"
    )
    identity = (f"{quoted(alias)}.{quoted(target.by_slot[slot].name)}" for slot in target.identity)
    chosen = f"{CHOSEN}({', '.join(identity)})"
    # With its own condition the write takes the rows in SQLite's order. A subquery makes it take
    # them by rowid anyway, and that or a random number need not give the same answer twice.
    reached = names_reached([*tokens[: statement.verb_place], *others, *condition], schema)
    is_random = not reached.isdisjoint(RANDOM_NAMES)
    if others and is_random:
        raise NeedsBulk("it joins by random numbers")
    if others or not (is_random or has_subquery(condition)):
        chosen = f"({spelled(condition) or 1}) AND {chosen}"
    head = edited(statement.text[: tokens[where - 1].end], [_to_real_table(tokens[start:])])
    return finder, f"{head} WHERE {chosen} {spelled(tokens[returning:])}"


def claims_query(text: str) -> tuple[str, int] | None:
    """Return the one SELECT that has SKIP LOCKED, with the handles of its rows as its last columns.

    Also return how many those are. There is none unless each of its rows is a row of its tables.
    """
    statement = parse(text)
    tokens = statement.tokens
    queries = [
        tokens[statement.verb_place :],
        *(each.items for each in walk(tokens) if is_query(each)),
    ]
    skipping = [query for query in queries if any(token.name == SKIPPING for token in query)]
    if len(skipping) != 1 or (query := skipping[0])[0].keyword != "SELECT":
        return None
    select, *others = syntax.parse_query(query).selects
    is_offset = find(select.clauses.get("LIMIT", ()), "OFFSET", ",") < len(
        select.clauses.get("LIMIT", ())
    )
    if others or select.distinct or is_offset or not is_plain(select):
        return None
    named = (source for source in select.sources if source.named_by)
    handles = [f"{quoted(s.alias)}.{HANDLE}" for s in named if s.named_by[0].name == SKIPPING]
    end = select.items[-1][-1].end
    head = source_text(text, tokens[: statement.verb_place])
    return (
        f"{head} {text[query[0].start : end]}, {', '.join(handles)} {text[end : query[-1].end]}",
        len(handles),
    )


def _to_real_table(tokens: Tokens) -> Edit:
    """Return the edit that makes the name at the start of these tokens mean the real table."""
    name = tokens[2] if tokens[1:] and tokens[1].keyword == "." else tokens[0]
    return Edit(tokens[0].start, name.start, " main.")


def _name_edits(tokens: Tokens, schema: Schema) -> Iterator[Edit]:
    for place, (token, following) in enumerate(pairwise(tokens)):
        rest = tokens[place + 2 : place + 3]
        if following.keyword == "." and token.name == "main" and rest[0].name in schema.sql_of:
            yield Edit(token.start, token.end, " temp")
        elif (token.word, following.word) == ("INDEXED", "BY"):
            # SQLite has chosen that index on the real table, so it is preferred anyway.
            yield Edit(token.start, rest[0].end, " ")


def _skipping_edits(query: Tokens, stored: set[str], only: Collection[str] = ()) -> Iterator[Edit]:
    """Yield edits that make the tables in a query's FROM pass by the rows that are locked."""
    for select in syntax.parse_query(query).selects:
        for source in select.sources:
            if only and source.alias not in only:
                continue
            if source.group and not source.name:
                yield from _skipping_edits(source.group.items, stored)
            elif source.name in stored:
                yield Edit(source.named_by[0].start, source.named_by[-1].start, f" {SKIPPING}.")
            elif not source.group:
                raise Unsupported(
                    f"SKIP LOCKED is not supported on {source.name}, which is not a stored table. "
                    "Put it on the SELECT that names the table."
                )
