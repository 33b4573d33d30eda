"""Decodes and checks a whole HTTP request, before any of it runs.

A request that breaks the protocol or passes a limit is therefore refused with nothing written.
This is plain code with no waits, so that a large request can be prepared off the event loop.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Raw

from quorlite.protocol import limits
from quorlite.protocol.errors import BadRequest, TooLarge
from quorlite.protocol.limits import Limits
from quorlite.protocol.sql_lexer import split_statements
from quorlite.protocol.statement_kinds import (
    may_write,
    savepoint_control,
    transaction_control,
    verb_of,
)
from quorlite.server.hrana import messages
from quorlite.server.hrana.messages import Condition, CursorBody, PipelineBody
from quorlite.server.hrana.values import parameters_of

Body = TypeVar("Body", PipelineBody, CursorBody)

# Decoding holds up the event loop even from a thread, and whatever it builds is a JSON object.
_TOO_MANY_OBJECTS = re.compile(
    rb'(?:(?:[^"{]++|"(?:[^"\\]++|\\.)*+")*+\{){%d}+' % (limits.HRANA_OBJECTS + 1)
)


@dataclass(frozen=True, slots=True)
class Statement:
    """Holds a statement and its arguments, with what its text says about its kind."""

    sql: str
    verb: str
    may_write: bool
    # These are as `transaction_control` and `savepoint_control` give them.
    control: str | None
    savepoint: tuple[str, bytes] | None
    params: Raw | None = None
    want_rows: bool = True

    @classmethod
    def of(cls, sql: str) -> "Statement":
        control = transaction_control(sql)
        return cls(sql, verb_of(sql), may_write(sql), control, savepoint_control(sql))


class Step(NamedTuple):
    """Holds a statement that runs unless its condition is false."""

    statement: Statement
    condition: Condition | None = None


class Action(NamedTuple):
    """Holds one of a pipeline's requests, with the steps of any SQL that it has."""

    kind: type[messages.StreamRequest]
    steps: list[Step]


class Prepared(NamedTuple):
    """Holds a request that is fit to run."""

    actions: list[Action]
    # The stream has this stored SQL afterwards, or is closed if it is None.
    stored: Mapping[int, str] | None


def decoded(body: bytes, shape: type[Body]) -> Body:
    if body.count(b"{") > limits.HRANA_OBJECTS and _TOO_MANY_OBJECTS.match(body):
        raise TooLarge(f"A request may have {limits.HRANA_OBJECTS:,} JSON objects; split it.")
    try:
        return msgspec.json.decode(body, type=shape)
    except UnicodeDecodeError:
        raise BadRequest("The body is not UTF-8.") from None
    except RecursionError:
        raise _too_deep() from None
    except msgspec.DecodeError as failure:
        raise BadRequest(f"The body is wrong: {str(failure)[:300]}.") from None


def prepare(
    requests: list[messages.StreamRequest], stored: Mapping[int, str], allowed: Limits
) -> Prepared:
    """Check requests, and give each the SQL that will be stored when its turn comes."""
    preparer, actions, closed = _Preparer(stored, allowed), [], False
    for request in requests:
        if closed:
            raise BadRequest("No request may follow `close`.")
        actions.append(Action(type(request), preparer.steps_of(request)))
        closed = isinstance(request, messages.CloseRequest)
    kept = preparer.stored
    if not closed and (
        len(kept) > limits.STORED_SQL_TEXTS or characters_in(kept) > limits.STORED_SQL_CHARACTERS
    ):
        raise TooLarge(
            f"A stream may keep {limits.STORED_SQL_TEXTS:,} stored statements, of "
            f"{limits.STORED_SQL_CHARACTERS:,} characters in all; close some."
        )
    return Prepared(actions, None if closed else kept)


def characters_in(stored: Mapping[int, str]) -> int:
    return sum(map(len, stored.values()))


class _Preparer:
    def __init__(self, stored: Mapping[int, str], allowed: Limits) -> None:
        self.stored = dict(stored)
        self._allowed = allowed
        self._known: dict[str, Statement] = {}
        self._statements = self._characters = 0

    def steps_of(self, request: messages.StreamRequest) -> list[Step]:
        match request:
            case messages.ExecuteRequest(stmt):
                return [Step(self._bound(stmt))]
            case messages.BatchRequest(batch):
                for number, step in enumerate(batch.steps):
                    if step.condition:
                        _check_condition(step.condition, number, limits.CONDITION_DEPTH)
                return [Step(self._bound(step.stmt), step.condition) for step in batch.steps]
            case messages.SequenceRequest():
                return [
                    Step(
                        replace(self._statement(sql), want_rows=False),
                        messages.OkCondition(number - 1) if number else None,
                    )
                    for number, sql in enumerate(split_statements(self._text(request)))
                ]
            case messages.DescribeRequest():
                return [Step(self._statement(self._text(request)))]
            case messages.StoreSqlRequest(sql_id, sql):
                if sql_id in self.stored:
                    raise BadRequest(f"The sql_id {sql_id} is in use; close it first.")
                self.stored[sql_id] = sql
            case messages.CloseSqlRequest(sql_id):
                self.stored.pop(sql_id, None)
        return []

    def _bound(self, stmt: messages.Stmt) -> Statement:
        statement = self._statement(self._text(stmt))
        return replace(statement, params=parameters_of(stmt), want_rows=stmt.want_rows is not False)

    def _text(self, given: messages.SqlText) -> str:
        if (given.sql is None) == (given.sql_id is None):
            raise BadRequest("Give either `sql` or `sql_id`.")
        text = given.sql if given.sql_id is None else self.stored.get(given.sql_id)
        if text is None:
            raise BadRequest(f"The stream has no SQL with the sql_id {given.sql_id}.")
        self._characters += len(text)
        if self._characters > self._allowed.request_bytes:
            raise TooLarge(
                f"A request may have {self._allowed.request_bytes:,} bytes (request_bytes), with "
                "stored SQL counted each time that it is used.",
                "request_bytes",
            )
        return text

    def _statement(self, sql: str) -> Statement:
        self._statements += 1
        if self._statements > self._allowed.transaction_rows:
            raise TooLarge(
                f"A request may have {self._allowed.transaction_rows:,} statements "
                "(transaction_rows); split it.",
                "transaction_rows",
            )
        if sql not in self._known:
            self._known[sql] = Statement.of(sql)
        return self._known[sql]


def _check_condition(condition: Condition, number: int, depth: int) -> None:
    if not depth:
        raise _too_deep()
    match condition:
        case messages.OkCondition(step) | messages.ErrorCondition(step) if step >= number:
            raise BadRequest(f"The condition of step {number} names a step that is not before it.")
        case messages.NotCondition(inner):
            _check_condition(inner, number, depth - 1)
        case messages.AndCondition(parts) | messages.OrCondition(parts):
            for inner in parts:
                _check_condition(inner, number, depth - 1)


def _too_deep() -> TooLarge:
    return TooLarge(f"A condition may be nested {limits.CONDITION_DEPTH} deep.")
