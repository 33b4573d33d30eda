"""The functions give what Django's and peewee's own give, on generated inputs."""

import json
import sqlite3
import uuid
from contextlib import closing
from datetime import datetime, timedelta
from random import Random

import apsw
import peewee
import pytest
from django.db.backends.sqlite3._functions import register

from quorlite.nodes.functions.table import FUNCTIONS, Kind
from quorlite.nodes.sqlite import connect
from quorlite.protocol.errors import SqlError

PLACES = ["UTC", "Europe/Berlin", "America/Port-au-Prince", "Asia/Kathmandu", "Australia/Lord_Howe"]
DATE_UNITS = ["year", "quarter", "month", "week", "day"]
TIME_UNITS = ["hour", "minute", "second"]
DATE_PARTS = [*DATE_UNITS, "iso_year", "week_day", "iso_week_day"]


@pytest.fixture(scope="module")
def ours():
    with closing(connect()) as connection:
        yield connection


@pytest.fixture(scope="module")
def theirs():
    database = peewee.SqliteDatabase(":memory:")
    register(database.connection())
    yield database.connection()
    database.close()


def call(connection, name, *arguments):
    sql = f"SELECT {name}({', '.join('?' * len(arguments))})"
    return connection.execute(sql, arguments).fetchone()[0]


class Inputs(Random):
    def datetime(self):
        # Clocks change, and ISO years turn, near these.
        near = self.choice(["2024-03-31", "2024-10-27", "2021-01-01", "2024-11-03", "1019-06-01"])
        hours = self.choice([4, 100, 100_000]) * self.uniform(-1, 1)
        moment = datetime.fromisoformat(near) + timedelta(hours=hours)
        return moment.replace(microsecond=self.choice([0, 1000, moment.microsecond]))

    def or_odd(self, value):
        return value if self.random() < 0.9 else self.choice([None, "soon", "2024-13-01", 7])

    def moment(self):
        return self.or_odd(str(self.datetime()) + self.choice(["", "", "+02:00", "-05"]))

    def day(self):
        return self.or_odd(str(self.datetime().date()))

    def clock(self):
        return self.or_odd(str(self.datetime().time()))

    def zones(self):
        offsets = ["UTC+05:00", "UTC-03:30", "+3:00", "-04"]
        return self.choice(
            [(None, None), self.choices(PLACES, k=2), (self.choice(PLACES + offsets), "UTC")]
        )

    def text(self):
        return self.choice([None, *["".join(self.choices("aé😀 '", k=self.randrange(6)))] * 9])

    def duration(self):
        return self.randrange(-(10 ** self.randrange(15)), 10**14)

    def iso(self):
        moment = self.datetime()
        zone = self.choice(["", "Z", "+02:00", "-0330"])
        forms = [f"{moment}{zone}", moment.isoformat(), moment.date(), f"{moment.time()}{zone}"]
        return str(self.choice([*forms, f"{moment:%H:%M}", f"{moment:%Y-%m-%d %H:%M}", ""]))

    def document(self, depth=2):
        kind, size = self.randrange(3) if depth else 0, range(self.randrange(3))
        if kind == 0:
            return self.choice([1, 1.0, True, None, "a", 0, False])
        if kind == 1:
            return [self.document(depth - 1) for _ in size]
        return {self.choice("ab"): self.document(depth - 1) for _ in size}


ARGUMENTS = {
    "django_date_extract": lambda r: (r.choice(DATE_PARTS), r.day()),
    "django_time_extract": lambda r: (r.choice(TIME_UNITS), r.clock()),
    "django_datetime_extract": lambda r: (
        r.choice(DATE_PARTS + TIME_UNITS),
        r.moment(),
        *r.zones(),
    ),
    "django_datetime_cast_date": lambda r: (r.moment(), *r.zones()),
    "django_datetime_cast_time": lambda r: (r.moment(), *r.zones()),
    "django_date_trunc": lambda r: (
        r.choice(DATE_UNITS),
        *r.choice([(r.moment(), *r.zones()), (r.day(), None, None)]),
    ),
    "django_time_trunc": lambda r: (
        r.choice(TIME_UNITS),
        *r.choice([(r.moment(), *r.zones()), (r.clock(), None, None)]),
    ),
    "django_datetime_trunc": lambda r: (r.choice(DATE_UNITS + TIME_UNITS), r.moment(), *r.zones()),
    "django_time_diff": lambda r: (r.clock(), r.clock()),
    "django_timestamp_diff": lambda r: r.choice([(r.moment(), r.moment()), (r.day(), r.day())]),
    "django_format_dtdelta": lambda r: r.choice(
        [
            (r.choice("+-"), r.choice([r.moment(), r.day(), r.duration()]), r.duration()),
            (" + ", r.duration(), r.moment()),
            ("-", r.moment(), r.moment()),
            (r.choice("*/"), r.duration(), r.choice([3, 0.25, -7, None])),
        ]
    ),
    "lpad": lambda r: (r.text(), r.randrange(-3, 12), r.text()),
    "rpad": lambda r: (r.text(), r.randrange(-3, 12), r.text()),
    "repeat": lambda r: (r.text(), r.choice([None, -1, 0, 1, 5])),
    "reverse": lambda r: (r.text(),),
    **dict.fromkeys(["md5", "sha1", "sha224", "sha256", "sha384", "sha512"], lambda r: (r.text(),)),
    "bitxor": lambda r: (r.duration(), r.choice([None, r.duration()])),
    "cot": lambda r: (r.choice([None, 2, r.uniform(-9, 9)]),),
    "date_part": lambda r: (r.choice(["year", "month", "day", *TIME_UNITS]), r.iso()),
    "date_trunc": lambda r: (r.choice(["year", "month", "day", *TIME_UNITS]), r.iso()),
    "_pw_json_contains": lambda r: (r.or_odd(json.dumps(r.document())), json.dumps(r.document())),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_function_gives_what_the_frameworks_own_gives(ours, theirs, name):
    inputs, compared = Inputs(name), 0
    for _ in range(300):
        arguments = ARGUMENTS[name](inputs)
        try:
            expected = call(theirs, name, *arguments)
        except sqlite3.OperationalError:
            continue
        assert repr(call(ours, name, *arguments)) == repr(expected), arguments
        compared += 1
    assert compared > 200


def test_the_table_has_all_that_the_frameworks_add_and_hides_nothing_of_sqlites(theirs):
    query = "SELECT name FROM pragma_function_list"
    with closing(apsw.Connection("")) as plain, closing(sqlite3.connect("")) as pythons:
        built_in = {name for (name,) in plain.execute(query)}
        added = {name for (name,) in set(theirs.execute(query)) - set(pythons.execute(query))}
    names = {function.name for function in FUNCTIONS}
    assert "django_date_trunc" in added
    assert added <= names | built_in
    assert not names & built_in


def aggregate(connection, name, values):
    sql = f"SELECT {name}(column1) FROM (VALUES {', '.join(['(?)'] * len(values))})"
    return connection.execute(sql, values).fetchone()[0]


@pytest.mark.parametrize("name", ["var_pop", "var_samp", "stddev_pop", "stddev_samp"])
def test_a_spread_is_djangos_to_the_last_digit_in_any_order(ours, theirs, name):
    random = Random(name)
    for _ in range(100):
        scale, base = 10.0 ** random.randrange(-100, 100), random.choice([0, 1e9])
        values = [base + random.random() * scale for _ in range(random.randrange(2, 9))]
        values += random.choices(range(9), k=random.randrange(3))
        expected = aggregate(theirs, name, values)
        assert aggregate(ours, name, [None, *reversed(values)]) == expected


def test_aggregates_skip_null_and_give_it_for_too_few_values(ours):
    names = [function.name for function in FUNCTIONS if function.kind is Kind.AGGREGATE]
    assert {aggregate(ours, name, [None]) for name in names} == {None}
    assert [aggregate(ours, name, [5]) for name in ("var_pop", "stddev_samp")] == [0, None]
    others = ("bit_and", "bit_or", "bit_xor", "any_value")
    assert [aggregate(ours, name, [None, 12, 6, 5]) for name in others] == [4, 15, 15, 12]


@pytest.mark.filterwarnings("ignore:Possible nested set")
def test_any_arguments_give_a_value_or_an_sql_error(ours):
    # A replica that computes an index entry would be stopped by any other exception.
    odd = [None, 0, -1, 2**63 - 1, -(2**63), 1e308, float("inf"), b"\xff", "", "\0", "[" * 5000]
    odd += ["year", "week", "hour", "*", "/", "+", "-", "UTC", "Asia/Tokyo", "-23:59", "23:59:59"]
    odd += ["0001-01-01 00:00:00", "9999-12-31 23:59:59.999999", "9999-12-31", "٢٠٢٤-01-01"]
    random, outcomes = Random(1), set()
    for name, count, *_ in FUNCTIONS:
        for _ in range(100 * count**2 // 2):
            try:
                outcomes.add(type(call(ours, name, *random.choices(odd, k=count))))
            except SqlError:
                outcomes.add(SqlError)
    assert outcomes == {SqlError, type(None), int, float, str, bytes}


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("repeat('ab', 5000001)", "over 10,000,000 characters"),
        ("lpad('a', 1 << 60, 'b')", "over 10,000,000 characters"),
        ("rpad('a', 10000001, 'b')", "over 10,000,000 characters"),
        ("django_format_dtdelta('*', 1 << 62, 4)", "integer overflow"),
        ("django_date_extract('__class__', '2024-01-01')", "not a unit"),
        ("date_part('year', 'soon')", "not a date"),
        ("stddev_pop('a')", "not a number"),
        (f"_pw_json_contains('{'[' * 101}{']' * 101}', '1')", "nested 100 deep"),
    ],
)
def test_bad_input_is_refused_with_the_reason(ours, expression, message):
    with pytest.raises(SqlError, match=message):
        ours.execute(f"SELECT {expression}").fetchall()


@pytest.mark.parametrize("zone", ["Mars/Olympus", "Europe/../UTC", "zone.tab", "localtime", ""])
def test_a_zone_is_a_name_and_never_a_path(ours, zone):
    with pytest.raises(SqlError, match="no time zone"):
        call(ours, "django_datetime_cast_time", "2024-01-01 00:00:00", zone, "UTC")


@pytest.mark.parametrize(("zone", "time"), [("Etc/GMT+10", "02:00:00"), ("+0530", "17:30:00")])
def test_zones_that_django_misreads_on_sqlite_are_read_rightly(ours, zone, time):
    assert call(ours, "django_datetime_cast_time", "2024-01-01 12:00:00", zone, "UTC") == time


def test_random_values_have_their_forms(ours):
    rows = [ours.execute("SELECT rand(), uuidv4(), uuidv7()").get for _ in range(200)]
    fractions, fours, sevens = zip(*rows, strict=True)
    assert 0 <= min(fractions) < 0.2 < 0.8 < max(fractions) < 1
    assert {uuid.UUID(each).version for each in fours} == {4}
    assert {uuid.UUID(each).version for each in sevens} == {7}
    assert len({*fours, *sevens}) == 400
    assert list(sevens) == sorted(sevens)
