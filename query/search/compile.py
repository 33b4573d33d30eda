"""Prepares a statement to run on virtual tables, and works out how SQLite will search them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import apsw

from quorlite.protocol.sql_lexer import replace_parameters
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.analysis.analyzer import shape_of
from quorlite.query.analysis.compile import CompiledStatement
from quorlite.query.analysis.scope import Limit
from quorlite.query.parse.definition_text import Edit, edited
from quorlite.query.parse.statement import LockWait, parse
from quorlite.query.parse.syntax import UnrecognizedSyntax, parse_insert
from quorlite.query.parse.tokens import Kind, find, folded, is_query, tokenize, walk
from quorlite.query.schema.model import Schema
from quorlite.query.scratch.database import ScratchDatabase
from quorlite.query.search import bytecode, rewriting
from quorlite.query.search.access import Access, Hints
from quorlite.query.search.columns import Column
from quorlite.query.search.database import SearchDatabase, virtual_table
from quorlite.query.search.exceptions import check_searchable
from quorlite.query.search.expressions import Constant, index_edits
from quorlite.query.search.known_rows import NeedsBulk
from quorlite.query.search.membership import with_lookups
from quorlite.query.search.pushdown import with_conditions_pushed_down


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
    # This is true of a write whose subqueries would see the rows that it has changed so far.
    reads_while_writing: bool = False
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
        self._constants = constants
        self._preferred = preferred
        self._limits: list[Limit] = []

    def search(self) -> Search:
        compiled = self._compiled
        statement = compiled.statement
        relations = compiled.relations
        check_searchable(compiled, self._schema)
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
        statement = compiled.statement
        if target is None:
            return Search([], self._planned(text), limits=self._limits)
        if compiled.insertion:
            main = self._planned(rewriting.insert_into_real_table(text, target))
            tail = parse_insert(statement.tokens, statement.verb_place).tail
            return Search([], main, None, self._limits, any(map(is_query, walk(tail))))
        finding, changing = rewriting.finder_and_change(text, target, self._schema)
        finder = self._planned(finding)
        # The write's own program may hide a comparison in a search of the real table.
        change = self._planned(changing, finder.hints)
        return Search([], change, finder, self._limits, reads_while_writing=True)

    def _view(self, name: str) -> str:
        head, query = self._view_parts(name)
        return f"CREATE TEMP {head} {self._with_hidden_columns(query)}"

    def _view_parts(self, name: str) -> tuple[str, str]:
        """Return a view's definition from VIEW through AS, and its query."""
        sql = self._schema.sql_of[name]
        tokens = tokenize(sql)
        start = tokens[find(tokens, "AS") + 1].start
        return sql[tokens[1].start : start], rewriting.on_virtual_tables(
            parse(sql[start:]), self._schema
        )

    def _view_query(self, name: str) -> str | None:
        head, query = self._view_parts(name)
        return None if any(token.kind is Kind.GROUP for token in tokenize(head)) else query

    def _with_hidden_columns(self, text: str) -> str:
        with suppress(UnrecognizedSyntax):
            if any(relation.computes for relation in self._schema.relations.values()):
                text = with_conditions_pushed_down(text, self._schema, self._view_query)
        statement = parse(text)
        edits: list[Edit] = []
        # What cannot be analysed still runs, though by ordinary indexes alone.
        with suppress(UnrecognizedSyntax):
            shape = shape_of(statement, self._schema, replaces=False)
            for scope in shape.scopes:
                edits += index_edits(text, shape, scope, self._database.columns_of, self._constants)
                self._limits += filter(None, [scope.bounds()])
        return edited(statement.text, edits)

    def _planned(self, text: str, known: Hints | None = None) -> SearchSql:
        planned = self._planned_as_written(text, known)
        if planned.scanned and (lookups := with_lookups(text)) != text:
            other = self._planned_as_written(lookups, known)
            return other if other.scanned < planned.scanned else planned
        return planned

    def _planned_as_written(self, text: str, known: Hints | None) -> SearchSql:
        places: list[int] = []

        def anonymous(spelling: str, number: int) -> str:
            places.append(number)
            return "? "

        sql = replace_parameters(self._with_hidden_columns(text), anonymous)
        bindings = [self._values[place - 1] for place in places]
        # An automatic index would hide its comparisons too.
        self._database.execute("PRAGMA automatic_index = OFF")
        try:
            program = self._program(sql, bindings, Hints(scans_only=True))
        finally:
            self._database.execute("PRAGMA automatic_index = ON")
        converted, mixed = bytecode.odd_comparisons(program, self._column)
        known = known or Hints()
        hints = Hints(self._preferred, converted.union(known.converted), mixed.union(known.mixed))
        return SearchSql(sql, places, hints, bytecode.loops_of(self._program(sql, bindings, hints)))

    def _column(self, table: int, number: int) -> Column:
        return self._database.columns_of(self._schema.by_id[table]).at(number)

    def _program(
        self, sql: str, bindings: list[SqlValue], hints: Hints
    ) -> list[bytecode.Instruction]:
        # The listing shows a blob literal as text, which need not be UTF-8.
        tokens = tokenize(sql) if "x'" in sql.lower() else []
        blobs = [token for token in walk(tokens) if token.kind is Kind.BLOB]
        sql = edited(sql, [Edit(token.start, token.end, "x''") for token in blobs])
        self._database.module.hints = hints
        listing = self._database.execute(sql, bindings, explain=1)
        program = bytecode.instructions(listing)
        # A real table has no rows here but those that a write changes.
        if self._compiled.target is None and any(step.opcode == "OpenRead" for step in program):
            raise NeedsBulk("it names a real table")
        return program
