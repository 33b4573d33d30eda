"""Prepares a statement to run on virtual tables, and works out how SQLite will search them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import apsw

from quorlite.protocol.sql_values import SqlValue
from quorlite.query.analysis.compile import CompiledStatement
from quorlite.query.analysis.scope import Limit
from quorlite.query.parse.statement import LockWait
from quorlite.query.parse.syntax import UnrecognizedSyntax
from quorlite.query.parse.tokens import folded
from quorlite.query.schema.model import Schema
from quorlite.query.scratch.database import ScratchDatabase
from quorlite.query.search import rewriting
from quorlite.query.search.access import Access, Hints
from quorlite.query.search.database import SearchDatabase, virtual_table
from quorlite.query.search.exceptions import check_searchable
from quorlite.query.search.expressions import Constant
from quorlite.query.search.known_rows import NeedsBulk
from quorlite.query.search.membership import with_lookups
from quorlite.query.search.planner import Planner, view_parts, with_anonymous_parameters


@dataclass(frozen=True)
class SearchSql:
    """Holds one statement for a `SearchDatabase`, and what is known of its loops."""

    sql: str
    # This has the number of the user's parameter that each `?` stands for.
    places: list[int]
    hints: Hints
    loops: list[tuple[Access, bool]]
    # So many of its last columns are the handles of rows.
    handles: int = 0

    @property
    def scanned(self) -> set[int]:
        """Return the tables of which it is sure to read every row."""
        return {access.table for access, may_stop in self.loops if access.is_scan and not may_stop}

    def bindings(self, values: Sequence[SqlValue]) -> list[SqlValue]:
        return [values[place - 1] for place in self.places]

    @property
    def stoppable(self) -> set[Access]:
        return {access for access, may_stop in self.loops if may_stop}


@dataclass(frozen=True)
class Search:
    """Holds all that is needed to run a statement by searching indexes."""

    # These create the virtual tables and views that it names.
    definitions: list[str]
    # This is the query, or the write.
    main: SearchSql
    # This finds the rows of an UPDATE or a DELETE.
    finder: SearchSql | None = None
    limits: list[Limit] = field(default_factory=list)
    # This finds the rows that a SKIP LOCKED query returns, so that it locks no others.
    claims: SearchSql | None = None

    @property
    def loops(self) -> list[tuple[Access, bool]]:
        return [*(self.finder.loops if self.finder else ()), *self.main.loops]

    @property
    def scanned(self) -> set[int]:
        return self.main.scanned | (self.finder.scanned if self.finder else set())


def indexes_chosen(
    scratch: ScratchDatabase, compiled: CompiledStatement, values: Sequence[SqlValue]
) -> set[str]:
    """Return the indexes by which SQLite would run a statement on the real tables."""
    sql = compiled.statement.text if compiled.insertion else compiled.sql
    with scratch.guarded():
        steps = scratch.execute(sql, values, explain=2).fetchall()
    plan = "".join(f"{step[-1]} " for step in steps)
    relations = (reference.relation for reference in compiled.shape.references)
    names = (index.name for relation in relations for index in relation.searchable)
    return {name for name in names if f" INDEX {name} " in plan}


def compile_search(
    database: SearchDatabase,
    compiled: CompiledStatement,
    values: Sequence[SqlValue],
    constants: Mapping[int, Constant],
    preferred: set[str],
) -> Search:
    """Compile a statement for virtual tables, or raise `NeedsBulk` if they cannot run it.

    The result is right for any parameters that have these `constants` at the same numbers.
    """
    compiler = _Compiler(database, compiled, values, constants, preferred)
    try:
        return compiler.search()
    except (apsw.SQLError, UnicodeError, UnrecognizedSyntax, RecursionError) as failure:
        raise NeedsBulk("it has a form that only the real tables accept") from failure


class _Compiler:
    """Rewrites one statement, and has SQLite plan it on the virtual tables."""

    def __init__(
        self,
        database: SearchDatabase,
        compiled: CompiledStatement,
        values: Sequence[SqlValue],
        constants: Mapping[int, Constant],
        preferred: set[str],
    ) -> None:
        self._database = database
        self._schema: Schema = database.schema
        self._compiled = compiled
        self._values = values
        self._preferred = preferred
        self._planner = Planner(database, constants, only_virtual=compiled.target is None)
        self._limits = self._planner.limits

    def search(self) -> Search:
        compiled = self._compiled
        statement = compiled.statement
        relations = compiled.relations
        check_searchable(compiled, [statement.tokens], relations, self._schema)
        definitions = [virtual_table(relation, skipping=False) for relation in relations]
        if any(clause.wait is LockWait.SKIP_LOCKED for clause in statement.locking):
            definitions += [virtual_table(relation, skipping=True) for relation in relations]
        definitions += [self._view(folded(view.name)) for view in compiled.views]
        self._database.show(definitions)
        text = rewriting.on_virtual_tables(statement, self._schema)
        return replace(self._search(text), definitions=definitions, claims=self._claims(text))

    def _claims(self, text: str) -> SearchSql | None:
        if not self._compiled.statement.waits_for_locks and (query := rewriting.claims_query(text)):
            # A subquery that names a column from outside cannot run alone.
            with suppress(apsw.SQLError):
                return replace(self._planned(query[0]), handles=query[1])
        return None

    def _search(self, text: str) -> Search:
        compiled, target = self._compiled, self._compiled.target
        if target is None:
            return Search([], self._planned(text), limits=self._limits)
        if compiled.insertion:
            main = self._planned(rewriting.insert_into_real_table(text, target))
            return Search([], main, None, self._limits)
        finding, changing = rewriting.finder_and_change(text, target, self._schema)
        finder = self._planned(finding)
        # The write's own program may hide a comparison in a search of the real table.
        change = self._planned(changing, finder.hints)
        return Search([], change, finder, self._limits)

    def _view(self, name: str) -> str:
        head, query = view_parts(name, self._schema)
        return f"CREATE TEMP {head} {self._planner.with_hidden_columns(query)}"

    def _planned(self, text: str, known: Hints | None = None) -> SearchSql:
        planned = self._planned_as_written(text, known)
        if planned.scanned and (lookups := with_lookups(text)) != text:
            other = self._planned_as_written(lookups, known)
            return other if other.scanned < planned.scanned else planned
        return planned

    def _planned_as_written(self, text: str, known: Hints | None) -> SearchSql:
        sql, places = with_anonymous_parameters(self._planner.with_hidden_columns(text))
        bindings = [self._values[place - 1] for place in places]
        hints = replace(known or Hints(), preferred=self._preferred)
        return SearchSql(sql, places, *self._planner.loops(sql, bindings, hints))
