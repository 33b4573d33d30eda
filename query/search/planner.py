"""Has SQLite plan some SQL on virtual tables, with every index on offer, and reads its loops."""

from collections.abc import Mapping
from contextlib import suppress

from quorlite.protocol.sql_lexer import replace_parameters
from quorlite.protocol.sql_values import SqlValue
from quorlite.query.analysis.analyzer import shape_of
from quorlite.query.analysis.scope import Limit
from quorlite.query.parse.definition_text import Edit, edited
from quorlite.query.parse.statement import parse
from quorlite.query.parse.syntax import UnrecognizedSyntax
from quorlite.query.parse.tokens import Kind, find, tokenize, walk
from quorlite.query.schema.model import Schema
from quorlite.query.search import bytecode, rewriting
from quorlite.query.search.access import Access, Hints
from quorlite.query.search.columns import Column
from quorlite.query.search.database import SearchDatabase
from quorlite.query.search.expressions import Constant, index_edits
from quorlite.query.search.known_rows import NeedsBulk
from quorlite.query.search.pushdown import with_conditions_pushed_down


def with_anonymous_parameters(text: str) -> tuple[str, list[int]]:
    """Return SQL in which every parameter is a `?`, and the number that each had."""
    places: list[int] = []

    def anonymous(spelling: str, number: int) -> str:
        places.append(number)
        return "? "

    return replace_parameters(text, anonymous), places


def view_parts(name: str, schema: Schema) -> tuple[str, str]:
    """Return a view's definition from VIEW through AS, and its query on virtual tables."""
    sql = schema.sql_of[name]
    tokens = tokenize(sql)
    start = tokens[find(tokens, "AS") + 1].start
    return sql[tokens[1].start : start], rewriting.on_virtual_tables(parse(sql[start:]), schema)


class Planner:
    """Plans the SQL of one statement, whose parameters have these `constants` by number."""

    def __init__(
        self,
        database: SearchDatabase,
        constants: Mapping[int, Constant],
        only_virtual: bool = False,
    ) -> None:
        # These are the limits of the SELECTs that it has seen.
        self.limits: list[Limit] = []
        self._database = database
        self._schema = database.schema
        self._constants = constants
        self._only_virtual = only_virtual

    def with_hidden_columns(self, text: str) -> str:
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
                self.limits += filter(None, [scope.bounds()])
        return edited(statement.text, edits)

    def loops(
        self, sql: str, bindings: list[SqlValue], known: Hints
    ) -> tuple[Hints, list[tuple[Access, bool]]]:
        """Return the hints under which some SQL must be compiled, and the loops that it has."""
        # An automatic index would hide its comparisons too.
        self._database.execute("PRAGMA automatic_index = OFF")
        try:
            programs = self._programs(sql, bindings, Hints(scans_only=True))
        finally:
            self._database.execute("PRAGMA automatic_index = ON")
        converted, mixed = set(known.converted), set(known.mixed)
        for program in programs:
            some_converted, some_mixed = bytecode.odd_comparisons(program, self._column)
            converted |= some_converted
            mixed |= some_mixed
        hints = Hints(known.preferred, converted, mixed)
        programs = self._programs(sql, bindings, hints)
        return hints, [loop for program in programs for loop in bytecode.loops_of(program)]

    def _view_query(self, name: str) -> str | None:
        head, query = view_parts(name, self._schema)
        return None if any(token.kind is Kind.GROUP for token in tokenize(head)) else query

    def _column(self, table: int, number: int) -> Column:
        return self._database.columns_of(self._schema.by_id[table]).at(number)

    def _programs(
        self, sql: str, bindings: list[SqlValue], hints: Hints
    ) -> list[list[bytecode.Instruction]]:
        # The listing shows a blob literal as text, which need not be UTF-8.
        tokens = tokenize(sql) if "x'" in sql.lower() else []
        blobs = [token for token in walk(tokens) if token.kind is Kind.BLOB]
        sql = edited(sql, [Edit(token.start, token.end, "x''") for token in blobs])
        self._database.module.hints = hints
        programs = bytecode.programs(self._database.execute(sql, bindings, explain=1))
        # A real table has no rows here but those that a write changes.
        if self._only_virtual and any(step.opcode == "OpenRead" for step in programs[0]):
            raise NeedsBulk("it names a real table")
        return programs
