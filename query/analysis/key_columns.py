"""Adds hidden columns to a query, which give the keys of the stored rows behind each result row.

They come after the query's own columns, and pass through its views, common tables, subqueries in
FROM and UNION ALL. They stop at anything that merges rows, such as DISTINCT or an aggregate.
"""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from itertools import count, pairwise

from quorlite.query.analysis.expressions import is_aggregate
from quorlite.query.parse.syntax import COMPOUNDS, FromItem, Select, arms, parse_query, take_with
from quorlite.query.parse.tokens import Kind, Tokens, find, is_query, quoted, tokenize, walk
from quorlite.query.schema.model import KeyPart, Relation, Schema

# This is one table's key, as an expression for each of its parts.
Key = tuple[Relation, list[str]]


def naming_parts(relation: Relation) -> tuple[KeyPart, ...]:
    """Return the columns by which users know a row: its primary key, or else its rowid.

    They are in the order of their slots, which a change of the shard key leaves as it is.
    """
    if rowid := tuple(part for part in relation.key if part.slot == relation.rowid_slot):
        return rowid[:1]
    rest = set(relation.key[relation.shard_parts :])
    primary = (
        unique.parts for unique in relation.uniques_in_key if rest and rest <= {*unique.parts}
    )
    return tuple(sorted(next(primary, relation.key), key=lambda part: part.slot))


def with_key_columns(
    text: str, tokens: Tokens, schema: Schema, skipped: Container[int]
) -> tuple[str, list[Relation]]:
    """Return a query with the keys added, and their tables in order. `skipped` tables get none."""
    edited = _Text(text, tokens)
    keys = _Rewriter(schema, skipped).query(edited, tokens, {})
    return edited.between(0, len(text)), [relation for relation, _ in keys]


@dataclass
class _Text:
    """Holds a statement or a view's definition, and the changes that are to be made to it."""

    text: str
    tokens: Tokens
    edits: list[tuple[int, int, str]] = field(default_factory=list)

    def between(self, start: int, end: int) -> str:
        pieces = []
        for low, high, replacement in sorted(self.edits):
            pieces += [self.text[start:low], replacement]
            start = high
        return "".join(pieces) + self.text[start:end]

    def mentions(self, name: str) -> int:
        """Count the uses of a name, other than to qualify a column."""
        every = list(walk(self.tokens))
        dotted = {before.start for before, dot in pairwise(every) if dot.keyword == "."}
        return sum(token.name == name and token.start not in dotted for token in every)


class _Rewriter:
    """Goes down through a query's FROM clauses, and passes each key up under a name of its own."""

    def __init__(self, schema: Schema, skipped: Container[int]) -> None:
        self._schema = schema
        self._skipped = skipped
        self._names = (quoted(f"quorlite key {number}") for number in count())

    def query(self, text: _Text, tokens: Tokens, common: dict[str, Tokens]) -> list[Key]:
        """Add the keys to a query's columns, and return them by the names of those columns."""
        own, body = take_with(tokens)
        operators = (pair for pair in pairwise(body) if pair[0].keyword in COMPOUNDS)
        if any(following.keyword != "ALL" for _, following in operators):
            return []
        selects = parse_query(body).selects
        if any("VALUES" in select.clauses for select in selects):
            return []
        # An inner WITH could change what the names in an outer common table mean.
        common = dict.fromkeys(common, ()) | own if own else common
        if len(selects) == 1 and _is_all_of_one_source(selects[0]):
            return self._pass_through(text, body, selects[0], common)
        found = [
            self._select(text, arm, s, common) for arm, s in zip(arms(body), selects, strict=True)
        ]
        return self._append(text, selects, found)

    def _pass_through(
        self, text: _Text, tokens: Tokens, select: Select, common: dict[str, Tokens]
    ) -> list[Key]:
        """Handle `SELECT * FROM one`, where the star already brings a subquery's keys, and last."""
        return self._derived(text, tokens, select.sources[0], common) or self._append(
            text, [select], [self._stored(select.sources[0], common)]
        )

    def _append(self, text: _Text, selects: list[Select], found: list[list[Key]]) -> list[Key]:
        """Give each SELECT of a compound a column for every key, NULL in all but its own."""
        columns = [""] * len(selects)
        named: list[Key] = []
        for owner, keys in enumerate(found):
            for relation, expressions in keys:
                named.append((relation, [next(self._names) for _ in expressions]))
                for expression, name in zip(expressions, named[-1][1], strict=True):
                    for place in range(len(selects)):
                        columns[place] += f", {expression if place == owner else 'NULL'} AS {name}"
        for select, added in zip(selects, columns, strict=True) if named else ():
            end = select.items[-1][-1].end
            text.edits.append((end, end, added + " "))
        return named

    def _select(
        self, text: _Text, tokens: Tokens, select: Select, common: dict[str, Tokens]
    ) -> list[Key]:
        if _merges_rows(select):
            return []
        # A star would bring a subquery's keys in among the query's own columns.
        starred = any(item[-1].keyword == "*" for item in select.items)
        names = Counter(source.name for source in select.sources)
        keys = []
        for source in select.sources:
            keys += self._stored(source, common)
            if not starred and (names[source.name] == 1 or not source.name):
                keys += self._derived(text, tokens, source, common)
        return keys

    def _stored(self, source: FromItem, common: dict[str, Tokens]) -> list[Key]:
        relation = None if source.name in common else self._schema.relations.get(source.name)
        if relation is None or relation.derivation or relation.table.id in self._skipped:
            return []
        names = (relation.by_slot[part.slot].name for part in naming_parts(relation))
        return [(relation, [f"{quoted(source.alias)}.{quoted(name)}" for name in names])]

    def _derived(
        self, text: _Text, tokens: Tokens, source: FromItem, common: dict[str, Tokens]
    ) -> list[Key]:
        """Add the keys to a subquery, a common table or a view that a SELECT's FROM has."""
        if source.group:
            nested = not source.name and is_query(source.group)
            return self.query(text, source.group.items, common) if nested else []
        if source.name in common:
            # Its other uses, a recursive one among them, would get the columns too.
            definition = common[source.name]
            if not definition or text.mentions(source.name) != 2:
                return []
            keys = self.query(text, definition[-1].items, common)
            if keys and definition[1].kind is Kind.GROUP:
                end = definition[1].end - 1
                text.edits.append((end, end, _listed(keys)))
            return keys
        # A common table could hide a table that the view's own text names.
        if source.name in self._schema.views and not common:
            return self._view(text, tokens[find(tokens, "FROM") :], source)
        return []

    def _view(self, text: _Text, clauses: Tokens, source: FromItem) -> list[Key]:
        """Put a view's query, with the keys added, in the place of its name."""
        opening = (t for before, t in pairwise(clauses) if before.keyword in ("FROM", "JOIN", ","))
        mention = next((token for token in opening if token.name == source.name), None)
        sql = self._schema.sql_of[source.name]
        view = _Text(sql, tokenize(sql))
        place = find(view.tokens, "AS")
        columns, query = view.tokens[place - 1], view.tokens[place + 1 :]
        if not (mention and (keys := self.query(view, query, {}))):
            return []
        body = view.between(query[0].start, query[-1].end)
        if columns.kind is Kind.GROUP:
            name, listed = next(self._names), sql[columns.start : columns.end - 1] + _listed(keys)
            body = f"WITH {name} {listed}) AS ({body}) SELECT * FROM {name}"
        alias = f" AS {quoted(source.name)}" if source.alias == source.name else ""
        text.edits.append((mention.start, mention.end, f" ({body}){alias} "))
        return keys


def _listed(keys: list[Key]) -> str:
    return "".join(f", {name}" for _, names in keys for name in names)


def _is_all_of_one_source(select: Select) -> bool:
    starred = len(select.items) == 1 and select.items[0][-1].keyword == "*"
    return starred and len(select.sources) == 1 and not _merges_rows(select)


def _merges_rows(select: Select) -> bool:
    grouped = select.distinct or "GROUP" in select.clauses or "HAVING" in select.clauses
    return grouped or any(map(_has_aggregate, select.items))


def _has_aggregate(tokens: Tokens) -> bool:
    """Say whether an expression calls an aggregate, outside any subquery and not as a window."""
    for place, token in enumerate(tokens):
        if token.kind is not Kind.GROUP or is_query(token):
            continue
        after = [following.word for following in tokens[place + 1 : place + 4]]
        window = after[:1] == ["OVER"] or after[::2] == ["FILTER", "OVER"]
        called = place and tokens[place - 1].is_name and not window
        if called and is_aggregate(tokens[place - 1].name, token.items):
            return True
        if _has_aggregate(token.items):
            return True
    return False
