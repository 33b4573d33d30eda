"""Rewrites triggers so that they read virtual tables, and say which real rows they are to change.

SQLite keeps triggers in their order only in the `main` schema, where they see nothing else. So
their virtual tables are there too, under names of their own, and so are the views.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import apsw

from quorlite.nodes.functions.table import RANDOM_NAMES
from quorlite.protocol.sql_lexer import replace_parameters
from quorlite.query.analysis.compile import CompiledStatement, names_reached
from quorlite.query.parse import syntax
from quorlite.query.parse.definition_text import Edit, edited
from quorlite.query.parse.statement import QUERIES, Statement, parse
from quorlite.query.parse.tokens import (
    Kind,
    Tokens,
    find,
    folded,
    is_query,
    quoted,
    source_text,
    tokenize,
    walk,
)
from quorlite.query.parse.trigger_text import row_references
from quorlite.query.schema.model import Relation
from quorlite.query.search import rewriting
from quorlite.query.search.access import Hints
from quorlite.query.search.columns import HANDLE
from quorlite.query.search.compile import SearchSql
from quorlite.query.search.database import (
    TRIGGERS_PREFIX,
    WANTED,
    SearchDatabase,
    virtual_table_for_triggers,
)
from quorlite.query.search.exceptions import check_searchable
from quorlite.query.search.known_rows import NeedsBulk
from quorlite.query.search.membership import with_lookups
from quorlite.query.search.planner import Planner, view_parts, with_anonymous_parameters

_UNSEARCHABLE = (apsw.SQLError, UnicodeError, syntax.UnrecognizedSyntax, RecursionError)


class TriggerSearch:
    """Prepares a database for the triggers of one statement. Use it on a worker's thread."""

    def __init__(self, database: SearchDatabase, compiled: CompiledStatement) -> None:
        self._database = database
        self._schema = database.schema
        self._compiled = compiled
        self._planner = Planner(database, {})

    def plan(self, main: SearchSql, install: Callable[[], None]) -> SearchSql:
        """Return a write with the loops of its triggers, or raise `NeedsBulk`.

        `install` creates the triggers, as `rewrite` gives them.
        """
        compiled, schema = self._compiled, self._schema
        if not compiled.effects.is_understood:
            raise NeedsBulk("a trigger has a form that only the real tables accept")
        texts = [tokenize(trigger.sql) for trigger in compiled.effects.triggers]
        try:
            if compiled.writes_a_view:
                main = self._write_of_a_view()
                check_searchable(compiled, [compiled.statement.tokens], compiled.relations, schema)
            check_searchable(compiled, texts, compiled.effects.read, schema)
            self.show()
            install()
            indexes = (index.name for table in compiled.effects.read for index in table.searchable)
            known = replace(main.hints, preferred={*main.hints.preferred, *indexes})
            with self._database.firing(True, bool(compiled.effects.linked), compiled.recursive):
                hints, loops = self._planner.loops(main.sql, [None] * len(main.places), known)
        except _UNSEARCHABLE as failure:
            raise NeedsBulk("a trigger has a form that only the real tables accept") from failure
        return replace(main, hints=hints, loops=loops)

    def show(self) -> None:
        """Create the virtual tables that the triggers read, and put the views over those."""
        self._database.show(map(virtual_table_for_triggers, self._compiled.relations))
        for name in (folded(view.name) for view in self._compiled.views):
            if name not in self._database.searching_views:
                head, query = view_parts(name, self._schema)
                query = self._reading(query, None)
                self._database.execute(f"DROP VIEW main.{quoted(name)}")
                self._database.execute(f"CREATE {head} {query}")
                self._database.searching_views.add(name)

    def rewrite(self, text: str, table: Relation | None) -> Iterator[str]:
        """Yield what stands for one statement of a trigger on this table, or on a view."""
        statement = parse(text)
        if statement.verb in ("UPDATE", "DELETE"):
            start = syntax.change_target_start(statement.tokens, 0)
            if target := self._schema.relations.get(statement.tokens[start].name):
                yield self._reading(self._finder(statement, target), table)
        yield self._reading(text, table)

    def _write_of_a_view(self) -> SearchSql:
        """Return the statement itself, whose target is a view, as it reads virtual tables."""
        text = rewriting.on_virtual_tables(self._compiled.statement, self._schema)
        sql = self._renamed(self._planner.with_hidden_columns(text))
        return SearchSql(*with_anonymous_parameters(sql), Hints(), [])

    def _finder(self, statement: Statement, target: Relation) -> str:
        """Return a query that asks for the rows which an UPDATE or a DELETE is about to change."""
        choosing = statement.tokens[find(statement.tokens, "FROM", "WHERE") :]
        if not names_reached(choosing, self._schema).isdisjoint(RANDOM_NAMES):
            raise NeedsBulk("a trigger picks its rows by random numbers")
        finder, _ = rewriting.finder_and_change(statement.text, target, self._schema)
        return f"SELECT {WANTED}({HANDLE}) FROM ({finder})"

    def _reading(self, text: str, table: Relation | None) -> str:
        """Return a statement that reads only virtual tables, and is offered all their indexes."""
        text = with_lookups(rewriting.on_virtual_tables(parse(text), self._schema), ("new", "old"))
        # While the edits are chosen, a parameter stands for each value that compares as one does.
        plain = [each for each in row_references(tokenize(text)) if _is_plain(each[2].name, table)]
        numbered = (Edit(each[0].start, each[2].end, f" ?{n} ") for n, each in enumerate(plain, 1))
        offered = self._planner.with_hidden_columns(edited(text, numbered))
        restored = replace_parameters(offered, lambda _, n: source_text(text, plain[n - 1]))
        return self._renamed(restored)

    def _renamed(self, text: str) -> str:
        """Give the tables that a statement reads the names of the triggers' virtual tables."""
        statement, relations = parse(text), self._schema.relations
        flat = list(walk(statement.tokens))
        for query in (statement.tokens, *(token.items for token in flat if is_query(token))):
            if not relations.keys().isdisjoint(syntax.take_with(query)[0]):
                raise syntax.UnrecognizedSyntax("a common table has the name of a stored one")
        edits = {
            token.start: Edit(token.start, dot.end, " ")
            for token, dot, name in zip(flat, flat[1:], flat[2:], strict=False)
            if (token.name, dot.keyword) == ("temp", ".") and name.name in self._schema.sql_of
        }
        for named_by, needs_alias in _mentions(statement):
            if relation := relations.get(named_by[-1].name):
                alias = f"AS {quoted(relation.name)}" * needs_alias
                name = f" {quoted(TRIGGERS_PREFIX + relation.name)} {alias} "
                edits[named_by[0].start] = Edit(named_by[0].start, named_by[-1].end, name)
        return edited(statement.text, edits.values())


def _is_plain(column: str, table: Relation | None) -> bool:
    """Say whether a column of NEW or OLD has no affinity and the default collation."""
    field = table.by_name.get(column) if table else None
    return bool(table and field and field.collation == "BINARY" and field.slot != table.rowid_slot)


def _mentions(statement: Statement) -> Iterator[tuple[Tokens, bool]]:
    """Yield each name that a statement reads from, and whether it is in a FROM with no alias."""
    tokens = statement.tokens[statement.verb_place :]
    queries = [token.items for token in walk(statement.tokens) if is_query(token)]
    if statement.verb in QUERIES:
        queries.append(tokens)
    elif statement.verb in ("UPDATE", "DELETE"):
        yield from _named_sources(syntax.parse_change(tokens).sources[1:])
    elif source := syntax.parse_insert(tokens, 0).source:
        queries.append(source)
    for query in queries:
        for select in syntax.parse_query(query).selects:
            yield from _named_sources(select.sources)
    flat = list(walk(statement.tokens))
    for place, token in enumerate(flat[:-1]):
        if token.keyword == "IN" and flat[place + 1].kind is not Kind.GROUP:
            is_qualified = any(each.keyword == "." for each in flat[place + 2 : place + 3])
            yield flat[place + 1 : place + (4 if is_qualified else 2)], False


def _named_sources(sources: Sequence[syntax.FromItem]) -> Iterator[tuple[Tokens, bool]]:
    for source in sources:
        if source.group is None:
            yield source.named_by, not source.is_aliased
        elif not (source.name or is_query(source.group)):
            yield from _named_sources(syntax.parse_sources(source.group.items))
