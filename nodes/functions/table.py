"""Lists every function that Quorlite adds to SQLite, and gives them to a connection.

None has the name of one of SQLite's own. Each fails only with `SqlError`, which a replica that
computes an index entry takes for NULL.
"""

import operator
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import apsw

from quorlite.nodes.functions import chance, django_times, numbers, peewee_times, text
from quorlite.nodes.functions.json_containment import contains
from quorlite.nodes.functions.regexp import regexp
from quorlite.protocol.errors import SqlError
from quorlite.protocol.sql_values import SqlValue


class Kind(Enum):
    """Says what a function's value depends on, and so where it may be computed."""

    # Its arguments alone. It may run on any node, and its value may be stored.
    PURE = "pure"
    # Its last two arguments are time zones. It is pure unless they need the host's rules, and
    # otherwise runs only at the coordinator.
    ZONED = "zoned"
    # A `chance.Source`, which it takes as its argument. It runs only at the coordinator.
    RANDOM = "random"
    # A group's rows, which go to one `numbers.Accumulator` at the coordinator.
    AGGREGATE = "aggregate"


class Function(NamedTuple):
    """Describes a function. Unless it `takes_null`, a NULL other than a zone makes it give NULL."""

    name: str
    arguments: int
    kind: Kind
    compute: Callable[..., Any]
    takes_null: bool = False


FUNCTIONS = (
    Function("regexp", 2, Kind.PURE, regexp),
    Function("soundex", 1, Kind.PURE, text.soundex, takes_null=True),
    Function("lpad", 3, Kind.PURE, text.lpad),
    Function("rpad", 3, Kind.PURE, text.rpad),
    Function("repeat", 2, Kind.PURE, text.repeat),
    Function("reverse", 1, Kind.PURE, text.reverse),
    *(
        Function(algorithm, 1, Kind.PURE, partial(text.digest, algorithm))
        for algorithm in ("md5", "sha1", "sha224", "sha256", "sha384", "sha512")
    ),
    Function("bitxor", 2, Kind.PURE, numbers.bitxor),
    Function("cot", 1, Kind.PURE, numbers.cot),
    Function("date_part", 2, Kind.PURE, peewee_times.date_part),
    Function("date_trunc", 2, Kind.PURE, peewee_times.date_trunc),
    Function("_pw_json_contains", 2, Kind.PURE, contains),
    Function("django_date_extract", 2, Kind.PURE, django_times.extract),
    Function("django_time_extract", 2, Kind.PURE, django_times.time_extract),
    Function("django_time_diff", 2, Kind.PURE, django_times.time_diff),
    Function("django_timestamp_diff", 2, Kind.PURE, django_times.timestamp_diff),
    Function("django_format_dtdelta", 3, Kind.PURE, django_times.duration_arithmetic),
    Function("django_datetime_cast_date", 3, Kind.ZONED, django_times.cast_date),
    Function("django_datetime_cast_time", 3, Kind.ZONED, django_times.cast_time),
    Function("django_datetime_extract", 4, Kind.ZONED, django_times.extract),
    Function("django_date_trunc", 4, Kind.ZONED, django_times.date_trunc),
    Function("django_time_trunc", 4, Kind.ZONED, django_times.time_trunc),
    Function("django_datetime_trunc", 4, Kind.ZONED, django_times.datetime_trunc),
    Function("rand", 0, Kind.RANDOM, chance.rand),
    Function("uuidv4", 0, Kind.RANDOM, chance.uuid4),
    Function("uuidv7", 0, Kind.RANDOM, chance.uuid7),
    Function("var_pop", 1, Kind.AGGREGATE, partial(numbers.Spread, of_sample=False, root=False)),
    Function("var_samp", 1, Kind.AGGREGATE, partial(numbers.Spread, of_sample=True, root=False)),
    Function("stddev_pop", 1, Kind.AGGREGATE, partial(numbers.Spread, of_sample=False, root=True)),
    Function("stddev_samp", 1, Kind.AGGREGATE, partial(numbers.Spread, of_sample=True, root=True)),
    Function("bit_and", 1, Kind.AGGREGATE, partial(numbers.Bits, operator.and_)),
    Function("bit_or", 1, Kind.AGGREGATE, partial(numbers.Bits, operator.or_)),
    Function("bit_xor", 1, Kind.AGGREGATE, partial(numbers.Bits, operator.xor)),
    Function("any_value", 1, Kind.AGGREGATE, numbers.AnyValue),
)


def _of_kind(*kinds: Kind) -> list[Function]:
    return [function for function in FUNCTIONS if function.kind in kinds]


_RANDOM = _of_kind(Kind.RANDOM)
ZONED_NAMES = frozenset(function.name for function in _of_kind(Kind.ZONED))
# SQLite's own two are among these.
RANDOM_NAMES = frozenset(("random", "randomblob", *(function.name for function in _RANDOM)))


def define_functions(connection: apsw.Connection) -> None:
    """Give a connection all the functions.

    SQLite is told that the zoned ones are deterministic, so that an index may have those that read
    no rules. query/schema/stored_expressions.py refuses the rest.
    """
    for name, call, arguments in _SCALARS:
        connection.create_scalar_function(name, call, arguments, deterministic=True)
    for name, start, arguments in _AGGREGATES:
        connection.create_aggregate_function(name, start, arguments)
    define_random_functions(connection, chance.SYSTEM)


def define_random_functions(connection: apsw.Connection, source: chance.Source) -> None:
    for name, arguments, _, compute, _ in _RANDOM:
        connection.create_scalar_function(name, partial(compute, source), arguments)


def _checked(name: str, compute: Callable[..., Any], *arguments: SqlValue) -> SqlValue:
    try:
        value: SqlValue = compute(*arguments)
    except (ValueError, ArithmeticError) as failure:
        raise SqlError(f"{name}() failed: {failure}.") from None
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise SqlError(f"{name}() failed: integer overflow.")
    return value


def _scalar(function: Function) -> Callable[..., SqlValue]:
    name, count, kind, compute, takes_null = function
    required = 0 if takes_null else count - 2 * (kind is Kind.ZONED)

    def call(*arguments: SqlValue) -> SqlValue:
        return None if None in arguments[:required] else _checked(name, compute, *arguments)

    return call


class _Group:
    """Is what APSW steps through the rows of one group."""

    def __init__(self, function: Function) -> None:
        self._name = function.name
        self._accumulator: numbers.Accumulator = function.compute()

    def step(self, *values: SqlValue) -> None:
        if None not in values:
            _checked(self._name, self._accumulator.add, *values)

    def final(self) -> SqlValue:
        return _checked(self._name, self._accumulator.result)


_SCALARS = [(f.name, _scalar(f), f.arguments) for f in _of_kind(Kind.PURE, Kind.ZONED)]
_AGGREGATES = [(f.name, partial(_Group, f), f.arguments) for f in _of_kind(Kind.AGGREGATE)]
