"""Works out how to tell which stored rows a query's result shows.

The rows that were fetched will not do for that: a plan may fetch rows that the query then drops,
and a join on the nodes fetches none. So the result is made to tell, in the first way that applies.

1. The table's key is among the result's columns.
2. The key is added as hidden columns, which is possible unless the query merges the table's rows.
3. The fetched rows are matched with the result, by those of the table's columns that it does show.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import zip_longest

import apsw

from quorlite.protocol.errors import SqlError, TooLarge
from quorlite.protocol.sql_lexer import replace_parameters
from quorlite.query.analysis.compile import CompiledStatement, check
from quorlite.query.analysis.key_columns import naming_parts, with_key_columns
from quorlite.query.parse.statement import Statement, rewritten
from quorlite.query.parse.syntax import COMPOUNDS, UnrecognizedSyntax
from quorlite.query.parse.tokens import folded, tokenize, walk
from quorlite.query.schema.model import GENERATED, Relation, Schema
from quorlite.query.scratch.database import ScratchDatabase

Slots = tuple[int, ...]
# These are places among the columns of a result.
Places = tuple[int, ...]


@dataclass
class Provenance:
    """Says which of a query's result columns lead back to stored rows."""

    # This is the query, with any hidden columns after its own.
    statement: Statement
    # Each result row has a key of this table at these places.
    keys: list[tuple[Relation, Places]] = field(default_factory=list)
    # By table id, these slots are shown at these places. No slots at all stand for expressions.
    matches: dict[int, dict[Slots, list[Places]]] = field(default_factory=dict)


def provenance_of(
    scratch: ScratchDatabase, compiled: CompiledStatement, text: str, schema: Schema
) -> Provenance:
    """Analyse a query whose text is `text`. It uses the scratch database, so call it in `run`."""
    relations = [each.relation for each in compiled.shape.references]
    mentions = Counter(relation.table.id for relation in relations if not relation.derivation)
    shown = _shown_columns(scratch, compiled.statement, schema)
    # SQLite gives a compound's columns the origins that they have in just one of its SELECTs.
    compound = _has_compound(compiled, schema)
    provenance = Provenance(compiled.statement)
    for table, count in mentions.items():
        relation, places = schema.by_id[table], shown.get(table, {})
        parts = naming_parts(relation)
        if not compound and 1 in (count, len(parts)):
            columns = (places.get(part.slot, ()) for part in parts)
            provenance.keys += [(relation, key) for key in zip(*columns, strict=False)]
    told = {r.table.id for r, _ in provenance.keys if mentions[r.table.id] == 1}
    _add_key_columns(scratch, provenance, text, schema, told)
    keyed = {relation.table.id for relation, _ in provenance.keys}
    for table in mentions:
        if table in keyed:
            continue
        if table in shown:
            provenance.matches[table] = _layers(shown[table])
        elif (compound or not (keyed or shown)) and _reads_values(compiled, schema.by_id[table]):
            provenance.matches[table] = {(): [()]}
    return provenance


def _shown_columns(
    scratch: ScratchDatabase, statement: Statement, schema: Schema
) -> dict[int, dict[int, list[int]]]:
    """Ask SQLite which result columns are stored ones, and give their places by table and slot."""
    shown: dict[int, dict[int, list[int]]] = {}

    def describe(cursor: apsw.Cursor, *_: object) -> bool:
        for place, description in enumerate(cursor.description_full):
            table, column = description[3:]
            relation = schema.relations.get(folded(table or ""))
            found = relation.by_name.get(folded(column)) if relation else None
            if relation and found and found.slot != GENERATED:
                shown.setdefault(relation.table.id, {}).setdefault(found.slot, []).append(place)
        return False

    cursor = scratch.connection.cursor()
    cursor.exec_trace = describe
    with scratch.guarded(), suppress(apsw.ExecTraceAbort):
        cursor.execute(replace_parameters(statement.text, lambda *_: " NULL "), can_cache=False)
    return shown


def _has_compound(compiled: CompiledStatement, schema: Schema) -> bool:
    views = (tokenize(schema.sql_of[folded(view.name)]) for view in compiled.views)
    texts = (compiled.statement.tokens, *views)
    return any(token.keyword in COMPOUNDS for tokens in texts for token in walk(tokens))


def _add_key_columns(
    scratch: ScratchDatabase, provenance: Provenance, text: str, schema: Schema, told: set[int]
) -> None:
    """Give a query hidden columns for the keys of its tables, but for those `told` already."""
    # They can pass a limit, make a name ambiguous, or put an alias where `main.view` was.
    with suppress(UnrecognizedSyntax, SqlError, TooLarge):
        keyed, relations = with_key_columns(text, provenance.statement.tokens, schema, told)
        if relations:
            statement = rewritten(provenance.statement, keyed)
            end = len(check(scratch, statement))
            provenance.statement = statement
            for relation in reversed(relations):
                start = end - len(naming_parts(relation))
                provenance.keys.append((relation, tuple(range(start, end))))
                end = start


def _layers(places: dict[int, list[int]]) -> dict[Slots, list[Places]]:
    """Group a table's shown columns. A slot that is shown again is taken to be another row's."""
    layers: dict[Slots, list[Places]] = {}
    for layer in zip_longest(*places.values()):
        present = {s: place for s, place in zip(places, layer, strict=True) if place is not None}
        layers.setdefault(tuple(present), []).append(tuple(present.values()))
    return layers


def _reads_values(compiled: CompiledStatement, relation: Relation) -> bool:
    """Say whether a query reads more of a table's rows than that they exist."""
    naming = {part.slot for part in relation.key}.union(relation.identity, relation.required)
    return relation.computes or not naming.issuperset(compiled.slots[relation.table.id])
