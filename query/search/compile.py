"""Prepares a statement to run on virtual tables, and works out how SQLite will search them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

import apsw

from quorlite.protocol.sql_lexer import replace_parameters
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.analysis.analyzer import shape_of
from quorlite.query.analysis.compile import CompiledStatement
from quorlite.query.analysis.scope import Limit
from quorlite.query.parse.definition_text import Edit, edited
from quorlite.query.parse.statement import LockWait, parse
from quorlite.query.parse.syntax import UnrecognizedSyntax, parse_insert, parse_query
from quorlite.query.parse.tokens import Kind, Tokens, find, folded, is_query, tokenize, walk
from quorlite.query.schema.model import DISABLED_COLLATION, Relation, Schema
from quorlite.query.scratch.database import ScratchDatabase
from quorlite.query.search import bytecode, rewriting
from quorlite.query.search.access import Access, Hints
from quorlite.query.search.columns import Column
from quorlite.query.search.database import SearchDatabase, virtual_table
from quorlite.query.search.expressions import Constant, index_edits
from quorlite.query.search.known_rows import NeedsBulk


@dataclass(frozen=True)
class SearchSql:
    """Holds one statement for a `SearchDatabase`, and what is known of its loops."""

    sql: str
    # This has the number of the user's parameter that each `?` stands for.
    places: list[int]
    hints: Hints
    loops: list[tuple[Access, bool]]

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

    @property
    def loops(self) -> list[tuple[Access, bool]]:
        return [*(self.finder.loops if self.finder else ()), *self.main.loops]

    @property
    def scanned(self) -> set[int]:
        """Return the tables of which it is sure to read every row."""
        return {access.table for access, may_stop in self.loops if access.is_scan and not may_stop}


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


def _is_searchable(relation: Relation) -> bool:
    disabled = (f.is_disabled or f.collation == DISABLED_COLLATION for f in relation.fields)
    return bool(relation.searchable) and not (relation.disabled_keys or any(disabled))


def _collates_in_subquery(tokens: Tokens) -> bool:
    """Say whether a subquery sets the collation of an IN, which a virtual table is not told."""
    return any(
        token.keyword == "COLLATE"
        for keyword, group in pairwise(walk(tokens))
        if keyword.keyword == "IN" and is_query(group)
        for select in parse_query(group.items).selects
        for item in (*select.items, select.clauses.get("VALUES", ()))
        for token in walk(item)
    )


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
        compiled, target = self._compiled, self._compiled.target
        statement = compiled.statement
        relations = compiled.relations
        if compiled.reads_schema or statement.restoring or not all(map(_is_searchable, relations)):
            raise NeedsBulk("one of its tables cannot be searched")
        definitions = [virtual_table(relation, skipping=False) for relation in relations]
        if any(clause.wait is LockWait.SKIP_LOCKED for clause in statement.locking):
            definitions += [virtual_table(relation, skipping=True) for relation in relations]
        definitions += [self._view(folded(view.name)) for view in compiled.views]
        self._database.show(definitions)
        text = rewriting.on_virtual_tables(statement, self._schema)
        if target is None:
            return Search(definitions, self._planned(text), limits=self._limits)
        if compiled.insertion:
            main = self._planned(rewriting.insert_into_real_table(text, target))
            tail = parse_insert(statement.tokens, statement.verb_place).tail
            return Search(definitions, main, None, self._limits, any(map(is_query, walk(tail))))
        finder, change = map(self._planned, rewriting.finder_and_change(text, target))
        return Search(definitions, change, finder, self._limits, reads_while_writing=True)

    def _view(self, name: str) -> str:
        sql = self._schema.sql_of[name]
        tokens = tokenize(sql)
        start = tokens[find(tokens, "AS") + 1].start
        query = rewriting.on_virtual_tables(parse(sql[start:]), self._schema)
        return f"CREATE TEMP {sql[tokens[1].start : start]} {self._with_hidden_columns(query)}"

    def _with_hidden_columns(self, text: str) -> str:
        statement = parse(text)
        if _collates_in_subquery(statement.tokens):
            raise NeedsBulk("a subquery gives IN its collation")
        edits: list[Edit] = []
        # What cannot be analysed still runs, though by ordinary indexes alone.
        with suppress(UnrecognizedSyntax):
            shape = shape_of(statement, self._schema, replaces=False)
            for scope in shape.scopes:
                edits += index_edits(text, shape, scope, self._database.columns_of, self._constants)
                self._limits += filter(None, [scope.bounds()])
        return edited(statement.text, edits)

    def _planned(self, text: str) -> SearchSql:
        places: list[int] = []

        def anonymous(spelling: str, number: int) -> str:
            places.append(number)
            return "? "

        sql = replace_parameters(self._with_hidden_columns(text), anonymous)
        bindings = [self._values[place - 1] for place in places]
        program = self._program(sql, bindings, Hints(scans_only=True))
        hints = Hints(self._preferred, *bytecode.odd_comparisons(program, self._column))
        return SearchSql(sql, places, hints, bytecode.loops_of(self._program(sql, bindings, hints)))

    def _column(self, table: int, number: int) -> Column:
        return self._database.columns_of(self._schema.by_id[table]).at(number)

    def _program(
        self, sql: str, bindings: list[SqlValue], hints: Hints
    ) -> list[bytecode.Instruction]:
        # The listing shows a blob literal as text, which need not be UTF-8.
        blobs = [token for token in walk(tokenize(sql)) if token.kind is Kind.BLOB]
        sql = edited(sql, [Edit(token.start, token.end, "x''") for token in blobs])
        self._database.module.hints = hints
        listing = self._database.execute(sql, bindings, explain=1)
        program = bytecode.instructions(listing)
        # A real table has no rows here but those that a write changes.
        if self._compiled.target is None and any(step.opcode == "OpenRead" for step in program):
            raise NeedsBulk("it names a real table")
        return program
