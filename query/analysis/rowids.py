"""Rewrites an INSERT to ask for its rows' ids, which a scratch database would otherwise pick."""

from dataclasses import dataclass
from itertools import count, repeat

from quorlite.query.parse.statement import Statement
from quorlite.query.parse.syntax import COMPOUNDS, Insert, parse_insert, take_with
from quorlite.query.parse.tokens import Kind, Token, Tokens, find, quoted, source_text, split, walk
from quorlite.query.schema.model import GENERATED, Relation

# This function takes a table's id, and the row's place in the statement's own VALUES or else NULL.
# SQLite may ask twice for the id of a row that is alone there.
NEXT_ID = "quorlite_next_id"
_SOURCE = '"quorlite source"'
_CONSTANTS = (Kind.PARAMETER, Kind.NUMBER, Kind.STRING, Kind.BLOB)
FEW_ROWS = 16


@dataclass(frozen=True)
class InsertWithIds:
    """Holds an INSERT that has been rewritten to take its ids from the cluster."""

    # This is the statement, with NEXT_ID called wherever a row may lack its rowid.
    text: str
    # It is sure to take this many ids.
    ids: int
    # This is true if it gives rowids of its own, which may not be unique.
    names_rowid: bool


def insertion_of(
    statement: Statement, relation: Relation, in_trigger: bool = False
) -> InsertWithIds:
    """Rewrite an INSERT so that each row without a rowid calls `NEXT_ID`."""
    text, verb = statement.text, statement.tokens[statement.verb_place]
    opening = text[: verb.end]
    if statement.restoring and statement.tokens[statement.verb_place + 1].keyword == "INTO":
        # A table's own ON CONFLICT clause would skip, change or replace a row.
        opening += " OR ABORT"
    if relation.rowid_slot is None:
        return InsertWithIds(opening + text[verb.end :], ids=0, names_rowid=False)
    insert = parse_insert(statement.tokens, statement.verb_place)
    if insert.columns:
        fields = [relation.by_name[name[0].name] for name in split(insert.columns.items)]
    else:
        declared = relation.declared_names.values() if insert.source else ()
        fields = [field for field in declared if field.slot != GENERATED]
    places = [place for place, field in enumerate(fields) if field.slot == relation.rowid_slot]
    place = places[-1] if places else None
    names = [quoted(field.name) for field in fields]
    if place is None:
        names.append(quoted(relation.by_slot[relation.rowid_slot].name))
    source, ids = _source(text, insert, len(fields), place, relation.table.id, in_trigger)
    head = opening + text[verb.end : insert.head[-1].end]
    tail = text[insert.tail[0].start :] if insert.tail else ""
    # A backup's rowids are unique even where no key would show it.
    names_rowid = place is not None and not statement.restoring
    return InsertWithIds(f"{head} ({', '.join(names)}) {source} {tail}", ids, names_rowid)


def _source(
    text: str, insert: Insert, width: int, place: int | None, table: int, in_trigger: bool
) -> tuple[str, int]:
    """Return an INSERT's VALUES or query with ids added, and how many it is sure to take.

    `place` is that of the rowid among the `width` columns that the user gave, if it is one.
    """
    source, next_id = insert.source, f"{NEXT_ID}(abs({table}), NULL)"
    if not source:
        return f"VALUES ({NEXT_ID}({table}, 0))", 1
    if source[0].keyword == "VALUES" and all(token.word in ("", ",") for token in source[1:]):
        groups = source[1::2]
        if len(groups) > FEW_ROWS and all(_is_constant(t) for row in groups for t in row.items):
            # One call then serves every row, and the text stays short enough to be kept compiled.
            query = f"SELECT * FROM ({source_text(text, source)})"
            columns = [f"column{number + 1}" for number in range(width)]
            return _select(query, columns, place, next_id), len(groups) if place is None else 0
        # SQLite would add each bare number to a list that it searches for every call in any row.
        numbered = (f"{NEXT_ID}(abs({table}), abs({number}))" for number in count())
        calls = repeat(next_id) if in_trigger else numbered
        rows = [_row(text, row.items, place, next(calls)) for row in groups]
        if in_trigger and len(rows) == 1:
            return f"SELECT {rows[0][1:-1]} WHERE 1", 0
        return "VALUES " + ", ".join(rows), len(rows) if place is None else 0
    columns = [f"c{number}" for number in range(width)]
    named = f"WITH {_SOURCE} ({', '.join(columns)}) AS ({_untyped(text, source, width)})"
    return f"{named} {_select(f'SELECT * FROM {_SOURCE}', columns, place, next_id)}", 0


def _is_constant(token: Token) -> bool:
    return token.kind in _CONSTANTS or token.word in (",", "-", "NULL")


def _select(query: str, columns: list[str], place: int | None, next_id: str) -> str:
    """Return a SELECT of a query's columns, with an id for each row that lacks one."""
    results = [*columns, next_id] if place is None else list(columns)
    if place is not None:
        results[place] = f"coalesce({columns[place]}, {next_id})"
    # The OFFSET keeps SQLite from merging the two, so that ids follow the query's ORDER BY.
    return f"SELECT {', '.join(results)} FROM ({query} LIMIT -1 OFFSET 0) WHERE 1"


def _untyped(text: str, query: Tokens, width: int) -> str:
    """Return a query's text, with an empty first arm added if it is a compound that needs one.

    As a subquery, a compound whose first arm has a REAL column would make every arm's a real.
    """
    _, arms = take_with(query)
    # Lists of literals need no extra arm, and are often as long as SQLite allows.
    typed = any(token.word in ("FROM", "CAST") for token in walk(arms))
    if not typed or find(arms, *COMPOUNDS) == len(arms):
        return source_text(text, query)
    empty = f"SELECT {', '.join(['CAST(NULL AS BLOB)'] * width)} WHERE 0"
    return f"{text[query[0].start : arms[0].start]}{empty} UNION ALL {source_text(text, arms)}"


def _row(text: str, row: Tokens, place: int | None, next_id: str) -> str:
    if place is None:
        return f"({source_text(text, row)}, {next_id})"
    given = split(row)[place]
    if len(given) == 1 and given[0].kind is Kind.NUMBER:
        return f"({source_text(text, row)})"
    before, after = text[row[0].start : given[0].start], text[given[-1].end : row[-1].end]
    return f"({before}coalesce({source_text(text, given)}, {next_id}){after})"
