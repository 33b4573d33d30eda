"""A cluster and one SQLite database that are given the same statements, and must answer alike."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import apsw

from quorlite.nodes.sqlite import connect
from quorlite.protocol.answers.plan import Strategy
from quorlite.protocol.errors import ConstraintViolation, QuorliteError, SqlError
from quorlite.protocol.sql_values import SqlValue, from_json, to_json

# None leaves the choice to the planner.
STRATEGIES: tuple[Strategy | None, ...] = (None, *get_args(Strategy))
KV_TABLE = "CREATE TABLE kv (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID"
ROWS_SHOWN = 8

_PLACEMENT = re.compile(r" WITH \((?:shard_key|replicas|nodes) = [^)]*\)")
_WRITE = re.compile(r"(?!\s*(CREATE|DROP|ALTER)\b)", re.IGNORECASE)
_PLACE_IN_TEXT = re.compile(r" \(line \d+, column \d+\)$")
_CONSTRAINT_CODES = (apsw.SQLITE_CONSTRAINT, apsw.SQLITE_MISMATCH)

Row = tuple[SqlValue, ...]
Params = Sequence[SqlValue] | Mapping[str, SqlValue]
# From the body of a request to /v1/sql, to that of its answer. Raises the API's errors.
Send = Callable[[dict[str, Any]], dict[str, Any]]


class Difference(AssertionError):
    pass


@dataclass
class Answer:
    columns: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    changes: int = 0
    # Its code and its message.
    error: tuple[str, str] | None = None


class Twins:
    def __init__(self, send: Send) -> None:
        self.send = send
        self.sqlite = connect(cached_statements=0)
        self.sqlite.execute(KV_TABLE)
        # Both are given these, as the settings of their connections.
        self.settings: dict[str, bool] = {}
        self.configure(foreign_keys=True)
        # How many statements each strategy has had a part in.
        self.strategies: Counter[str] = Counter()
        self.last_stats: dict[str, Any] = {}

    def configure(self, **settings: bool) -> None:
        self.settings |= settings
        for name, value in settings.items():
            self.sqlite.pragma(name, value)

    def check(
        self,
        sql: str,
        params: Params = (),
        *,
        ordered: bool = False,
        strategies: Sequence[Strategy | None] = (None,),
        tolerance: float = 0,
    ) -> Answer:
        """Give SQLite's answer, or raise Difference. Only a query can take several strategies."""
        expected = self.ask_sqlite(sql, params)
        for strategy in strategies:
            actual = self.ask_cluster(sql, params, strategy)
            if problem := difference(expected, actual, ordered, tolerance):
                raise Difference(f"{sql}\nparams: {params}, strategy: {strategy}\n{problem}")
        return expected

    def script(self, *statements: str) -> None:
        for sql in statements:
            _require_success(sql, self.check(sql))

    def query(self, sql: str, params: Params = (), **options: Any) -> list[Row]:
        """Under every strategy. An error is no answer here, even if both give it."""
        answer = self.check(sql, params, strategies=STRATEGIES, **options)
        _require_success(sql, answer)
        return answer.rows

    def compare_tables(self) -> None:
        listed = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
        for (name,) in self.sqlite.execute(listed).fetchall():
            self.check(f'SELECT * FROM "{name}"')

    def strategies_used(self) -> str:
        counts = (f"{name} {self.strategies[name]:,}" for name in get_args(Strategy))
        return f"Statements by strategy: {', '.join(counts)}."

    def ask_sqlite(self, sql: str, params: Params = ()) -> Answer:
        before, answer, cursor = self.sqlite.total_changes(), Answer(), self.sqlite.cursor()

        def note_columns(*_: object) -> bool:
            # A comment after the statement is traced as one more, with no columns.
            answer.columns += [name for name, _ in cursor.get_description()]
            return True

        cursor.exec_trace = note_columns
        try:
            answer.rows = cursor.execute(_PLACEMENT.sub("", sql), params).fetchall()
            if sql.startswith("ALTER"):
                # SQLite lets through the columns of a check that it makes for itself.
                answer.columns = []
            if _WRITE.match(sql) and self.sqlite.total_changes() > before:
                answer.changes = self.sqlite.changes()
        except apsw.Error as failure:
            refused = getattr(failure, "result", 0) in _CONSTRAINT_CODES
            answer = Answer(
                error=((ConstraintViolation if refused else SqlError).code, str(failure))
            )
        return answer

    def ask_cluster(
        self, sql: str, params: Params = (), strategy: Strategy | None = None
    ) -> Answer:
        sent: object
        if isinstance(params, Mapping):
            sent = {name: to_json(value) for name, value in params.items()}
        else:
            sent = [to_json(value) for value in params]
        try:
            body = self.send(
                {"sql": sql, "params": sent, "strategy": strategy, "settings": self.settings}
            )
        except QuorliteError as failure:
            return Answer(error=(failure.code, _PLACE_IN_TEXT.sub("", failure.message)))
        self.last_stats = body["stats"]
        self.strategies.update(body["stats"]["strategies"])
        rows = [tuple(map(from_json, row)) for row in body["rows"]]
        return Answer(body["columns"], rows, body["changes"])

    def drop_everything(self) -> None:
        listed = self.sqlite.execute(
            "SELECT type, name FROM sqlite_master WHERE type IN ('table', 'view') "
            "AND name NOT IN ('kv', 'sqlite_sequence', 'sqlite_stat1', 'sqlite_stat4') "
            "ORDER BY rowid DESC"
        )
        self.configure(foreign_keys=False, recursive_triggers=False)
        self.script(*[f'DROP {kind} "{name}"' for kind, name in listed], "DELETE FROM kv")
        self.configure(foreign_keys=True)

    def close(self) -> None:
        self.sqlite.close()


def difference(expected: Answer, actual: Answer, ordered: bool, tolerance: float = 0) -> str | None:
    """`tolerance` is relative, and for sums of reals, which depend on the order of adding."""
    for aspect in ("error", "columns", "changes"):
        wanted, got = getattr(expected, aspect), getattr(actual, aspect)
        if wanted != got:
            return f"{aspect} of SQLite: {wanted}\n{aspect} of the cluster: {got}"
    wanted, got = (a.rows if ordered else sorted(a.rows, key=_place) for a in (expected, actual))
    if len(wanted) == len(got) and all(
        _same(one, other, tolerance)
        for rows in zip(wanted, got, strict=True)
        for one, other in zip(*rows, strict=True)
    ):
        return None
    ours, theirs = Counter(map(repr, got)), Counter(map(repr, wanted))
    if ours == theirs:
        return f"order of SQLite: {wanted[:ROWS_SHOWN]}\norder of the cluster: {got[:ROWS_SHOWN]}"
    missing, extra = (list(rows.elements())[:ROWS_SHOWN] for rows in (theirs - ours, ours - theirs))
    return f"only in SQLite: {', '.join(missing)}\nonly in the cluster: {', '.join(extra)}"


def _require_success(sql: str, answer: Answer) -> None:
    if answer.error:
        raise Difference(f"{sql}\nboth refuse it: {answer.error}")


def _place(row: Row) -> str:
    """Adding zero turns -0.0 into 0.0, which SQLite holds to be the same."""
    return repr([value + 0.0 if isinstance(value, float) else value for value in row])


def _same(one: SqlValue, other: SqlValue, tolerance: float) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=tolerance)
    return type(one) is type(other) and one == other


def statements_of(script: str) -> Iterator[str]:
    pending = ""
    for piece in script.rstrip().removesuffix(";").split(";"):
        pending += piece + ";"
        if apsw.complete(pending):
            yield pending
            pending = ""


def encoded(body: dict[str, Any]) -> bytes:
    return json.dumps(body).encode()
