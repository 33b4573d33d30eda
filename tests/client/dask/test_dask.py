"""Reads and writes through Dask, with tasks in this process. Dask is slow to import, so late."""

import datetime
import json
import math
import pickle
import re
import secrets
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest
from protected import READ_TOKEN, TOKEN

import quorlite
from quorlite import BadRequest
from quorlite.dask import _writes as _job_writes
from quorlite.dask._cluster import JobCluster
from quorlite.dask._writes import PROGRESS_PREFIX, PartitionWrite, TableTarget

ROOT = Path(__file__).parents[3]


@pytest.fixture
def dask():
    import dask
    import dask.bag
    import dask.dataframe

    with dask.config.set(scheduler="sync"):
        yield dask


@pytest.fixture
def open_job(dask, cluster):
    from quorlite.dask import Job

    return lambda url=cluster.url, **options: Job(url, **options)


@pytest.fixture
def db(cluster):
    with quorlite.connect(cluster.url) as db:
        yield db
        assert list(db.scan(PROGRESS_PREFIX)) == []


@pytest.fixture
def create(db):
    names = []

    def create(columns, *rows):
        names.append(f"t_{secrets.token_hex(6)}")
        db.sql(f"CREATE TABLE {names[-1]} ({columns})")
        for row in rows:
            db.sql(f"INSERT INTO {names[-1]} VALUES ({','.join('?' * len(row))})", row)
        return names[-1]

    yield create
    for name in names:
        db.sql(f"DROP TABLE {name}")


def test_dask_is_imported_only_on_request_and_its_absence_is_explained():
    script = (
        "import sys, quorlite; assert not {'dask', 'pandas'} & set(sys.modules); "
        "sys.modules['dask'] = None; import quorlite.dask"
    )
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ran.stderr.endswith("pip install 'quorlite[dask]'\n")


@pytest.mark.long
def test_the_manual_runs_and_names_everything_public(dask, cluster, db, monkeypatch):
    from quorlite.dask import Job

    monkeypatch.setenv("QUORLITE_URL", cluster.url)
    manual = (ROOT / "docs/dask.md").read_text()
    [example] = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    exec(example, {})
    db.sql("DROP TABLE sale")
    db.sql("DROP TABLE takings")
    assert [name for name in vars(Job) if name[0] != "_" and name not in manual] == []


def test_every_value_comes_back_as_it_was(open_job, db, create):
    columns = 'id INTEGER PRIMARY KEY, n INT, r REAL, "a ""b""" TEXT, data BLOB, anything'
    rows = [
        (1, 2**53 + 1, 4.0, "", b"", 2**63 - 1),
        (2, -(2**63), -math.inf, "a\0😀", b"\0\xff", 4.0),
        (3, None, None, None, None, None),
        (4, 0, 5e-324, "NA", b"text", "4"),
        (5, 2**63 - 1, 0.1, "nan", b"\x80", b"4"),
    ]
    source, copy = create(columns, *rows), create(columns)
    with open_job() as job:
        assert repr(sorted(job.read_rows(source, npartitions=2))) == repr(rows)
        for count in (1, 8):
            frame = job.read_table(source, npartitions=count)
            dtypes = ["Int64", "Int64", "Float64", "string", "object", "object"]
            assert list(map(str, frame.dtypes)) == list(map(str, frame.compute().dtypes)) == dtypes
            assert job.write_table(frame, copy, replace=True) == 5
            assert repr([*map(tuple, db.sql(f"SELECT * FROM {copy} ORDER BY id").rows)]) == repr(
                rows
            )


def test_a_value_that_its_dtype_would_change_is_refused(open_job, create):
    table = create("n INT, price DECIMAL", [1, 2], ["one", 2.5], [1.5, 2**53 + 1])
    with open_job() as job:

        def read(column, **options):
            return job.read_table(table, npartitions=1, **options)[column].compute().tolist()

        with pytest.raises(BadRequest, match=r"\.n has the str 'one'.*dtypes=\{'n': 'object'\}"):
            read("n")
        with pytest.raises(BadRequest, match=r"float 1\.5"):
            read("n", where="n < 2")
        with pytest.raises(BadRequest, match="int 9007199254740993"):
            read("price", dtypes={"price": "Float64"})
        assert read("n", dtypes={"n": "object"}) == [1, "one", 1.5]
        assert read("price", dtypes={"price": "Float64"}, where="price < 3") == [2.0, 2.5]


def test_columns_and_conditions_reach_the_node(open_job, create, proxy):
    table = create("a INT, b TEXT, c TEXT", [1, "x' OR '1", "p"], [2, "y", "q"])
    with open_job(proxy.url, discover=False) as job:
        frame = job.read_table(table, where="b = :b", params={"b": "x' OR '1"}, npartitions=1)
        assert (frame["a"] + 1).sum().compute() == 2
        assert frame[[]].compute().shape == (1, 0)
        assert job.read_table(table, columns=["C", "a"]).columns.tolist() == ["C", "a"]
    asked = [json.loads(request.body) for request in proxy.requests("/v1/partitions/rows")]
    select = {"sql": f'SELECT "a" FROM "{table}" WHERE b = :b', "params": {"b": "x' OR '1"}}
    assert asked == [select, select]


def test_an_empty_table_keeps_its_columns(open_job, create):
    table = create("a INT, b TEXT")
    with open_job() as job:
        frame = job.read_table(table, npartitions=2)
        assert frame.compute().dtypes.astype(str).to_dict() == {"a": "Int64", "b": "string"}
        assert job.write_table(frame, table) == 0
        assert job.read_rows(table).count().compute() == 0


def test_keys_are_read_from_one_snapshot_and_written_back(open_job, db, prefix):
    values = {"a b+c&d": 2**64, "é\0": None, "😀": {"x": [Decimal("1e400"), 4.0, "\0"]}}
    stored = {f"{prefix}in +/{key}": value for key, value in values.items()}
    db.atomic({"op": "put", "key": key, "value": value} for key, value in stored.items())
    with open_job() as job:
        db.delete_range(prefix)
        pairs = job.read_keys(prefix + "in +/", npartitions=3)
        assert job.write_keys(pairs) == 3
        assert job.read_keys(prefix, where="value = ?", params=["null"]).count().compute() == 1
        assert set(job.read_table("kv", prefix=prefix)["key"].compute()) == set(stored)
    assert {item.key: item.value for item in db.scan(prefix)} == stored


def test_numpy_values_and_dates_are_written_as_sqlite_takes_them(open_job, dask, db, create):
    import pandas

    table = create("n, flag, r, at")
    columns = {
        "n": [2**62 + 1, 2],
        "flag": [True, False],
        "r": [0.5, math.nan],
        "at": [datetime.datetime(2020, 1, 2, 3, 4), None],
    }
    with open_job() as job:
        job.write_table(dask.dataframe.from_pandas(pandas.DataFrame(columns)), table)
    assert db.sql(f"SELECT * FROM {table} ORDER BY n").rows == [
        [2, 0, None, None],
        [2**62 + 1, 1, 0.5, "2020-01-02 03:04:00"],
    ]


def test_bad_arguments_are_refused_before_any_task_runs(open_job, dask, create):
    table = create("a INT, b INT", [1, 2])
    with open_job() as job:
        frame = job.read_table(table, npartitions=1)
        for options, message in [
            ({"columns": "a"}, "list of one name or more"),
            ({"columns": ["a", "a"]}, "twice"),
            ({"columns": ["z"]}, "no such column: z"),
            ({"where": "a >"}, "incomplete input"),
            ({"where": frame["a"] > 1}, "where is SQL"),
            ({"npartitions": 0}, "1 or more"),
            ({"dtypes": {"z": "Int64"}}, "not among"),
            ({"dtypes": {"a": "int8"}}, "must be one of"),
            ({"prefix": "a"}, "for the table kv"),
        ]:
            with pytest.raises(quorlite.QuorliteError, match=message):
                job.read_table(table, **options)
        for result, target, message in [
            (frame.compute(), table, "not a pandas.DataFrame"),
            (frame.groupby("a").sum(), table, "index 'a' would not be written"),
            (frame.assign(c=1), table, "no column named c"),
            (frame, "nowhere", "no such table"),
        ]:
            with pytest.raises(quorlite.QuorliteError, match=message):
                job.write_table(result, target)
        with pytest.raises(BadRequest, match="pairs of a key and a value"):
            job.write_keys(dask.bag.from_sequence(["ab"]))
    with pytest.raises(BadRequest, match="closed"):
        job.read_keys()


def test_tasks_carry_the_token_and_the_authority_and_show_neither(
    open_job, dask, protected, prefix, tmp_path
):
    ca_file = tmp_path / "ca.pem"
    ca_file.write_bytes(protected.ca_file.read_bytes())
    with open_job(protected.url, token=TOKEN, ca_file=ca_file) as job:
        job.write_keys(dask.bag.from_sequence([(prefix, 1)]))
    with open_job(protected.url, token=READ_TOKEN, ca_file=ca_file) as job:
        ca_file.unlink()
        frame, pairs = job.read_table("kv", prefix=prefix, npartitions=2), job.read_keys(prefix)
        shown = [job, frame.expr.tree_repr(), dict(frame.optimize().dask), dict(pairs.dask)]
        assert READ_TOKEN not in repr(shown)
        assert pickle.loads(pickle.dumps(pairs)).compute() == [(prefix, 1)]
        with pytest.raises(quorlite.Forbidden):
            job.write_keys(pairs)


ROWS = [(number // 2,) for number in range(10)]


class Died(Exception):
    pass


@pytest.fixture
def writing(cluster, db, create, monkeypatch):
    """A write of three rows a batch into a table with no key, and a way to read the table."""
    monkeypatch.setattr(_job_writes, "BATCH_ROWS", 3)
    table = create("a")
    write = PartitionWrite(
        JobCluster(cluster.url, None, None, 60, True), TableTarget(table, ["a"], False)
    )
    return write, lambda: [*map(tuple, db.sql(f"SELECT a FROM {table} ORDER BY a").rows)]


def around_a_batch(monkeypatch, act):
    """`act(send)` stands in for the next transaction."""
    atomic = quorlite.Database.atomic

    def once(db, ops):
        monkeypatch.setattr(quorlite.Database, "atomic", atomic)
        return act(lambda: atomic(db, ops))

    monkeypatch.setattr(quorlite.Database, "atomic", once)


def send_and_raise(error):
    def act(send):
        send()
        raise error

    return act


def test_a_retry_in_another_order_and_other_batches_writes_only_the_rest(writing, monkeypatch):
    write, written = writing
    with write.tracking_progress(1):
        around_a_batch(monkeypatch, send_and_raise(Died()))
        with pytest.raises(Died):
            write.apply(ROWS, 0)
        assert len(written()) == 3
        monkeypatch.setattr(_job_writes, "BATCH_BYTES", 2)
        assert write.apply(ROWS[::-1], 0) == write.apply(ROWS, 0) == 10
    assert written() == ROWS


def test_of_two_attempts_at_once_only_one_writes_each_batch(writing, monkeypatch):
    write, written = writing
    with write.tracking_progress(1):
        around_a_batch(monkeypatch, lambda send: (write.apply(ROWS, 0), send()))
        assert write.apply(ROWS, 0) == 10
    assert written() == ROWS


def test_a_batch_whose_outcome_is_unknown_is_not_repeated(writing, monkeypatch):
    write, written = writing
    with write.tracking_progress(1):
        around_a_batch(monkeypatch, send_and_raise(quorlite.OutcomeUnknown("Lost.")))
        assert write.apply(ROWS, 0) == 10
    assert written() == ROWS


def test_a_retry_with_other_rows_fails_and_stops_all_later_attempts(writing, monkeypatch):
    write, written = writing
    with pytest.raises(BadRequest, match="gave other rows") as raised, write.tracking_progress(2):
        around_a_batch(monkeypatch, send_and_raise(Died()))
        with pytest.raises(Died):
            write.apply(ROWS, 0)
        write.apply([*ROWS[:-1], (99,)], 0)
    assert raised.value.__notes__ == ["Rows written before this, which stay: 3. No more will be."]
    for number in (0, 1):
        with pytest.raises(quorlite.Cancelled, match="writes no more"):
            write.apply(ROWS, number)
    assert written() == ROWS[:3]


def test_rows_that_refer_to_each_other_may_be_in_any_partition(dask, open_job, db, monkeypatch):
    import pandas

    monkeypatch.setattr(_job_writes, "BATCH_ROWS", 2)
    name = f"t_{secrets.token_hex(6)}"
    db.sql(f"CREATE TABLE {name} (id INTEGER PRIMARY KEY, boss INTEGER REFERENCES {name})")
    rows = [[1, 7], [2, 3], [3, 4], [4, 2], [5, None], [6, 5], [7, 6]]
    frame = dask.dataframe.from_pandas(pandas.DataFrame(rows, columns=["id", "boss"]), 3)
    with open_job() as job:
        assert job.write_table(frame, name) == 7
        with pytest.raises(quorlite.ConstraintViolation, match="FOREIGN KEY"):
            job.write_table(frame.assign(id=frame.id + 10, boss=99), name)
    assert db.sql(f"SELECT * FROM {name} ORDER BY id").rows == rows
    db.sql(f"DROP TABLE {name}")
