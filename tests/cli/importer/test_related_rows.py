"""A text file's rows are ordinary inserts, which fire triggers and obey foreign keys."""

import random
from pathlib import Path

import pytest

from quorlite._blocking.parents_first import parents_first
from quorlite.cli.transfer import table_writer

STAFF = "CREATE TABLE staff (id INTEGER PRIMARY KEY, boss REFERENCES Staff)"


@pytest.fixture
def load(run, monkeypatch):
    monkeypatch.setattr(table_writer, "BATCH_ROWS", 2)

    def into_staff(text, name="staff.csv", status=0):
        Path(name).write_text(text)
        return run("import", name, "--table", "staff", status=status)

    return into_staff


def test_parents_come_first_and_only_cycles_together():
    chance = random.Random(1)
    for _ in range(300):
        parents = [chance.sample(range(8), chance.randrange(3)) for _ in range(8)]
        reach = [{row} for row in range(8)]
        for _ in range(8):
            reach = [each.union(*(parents[row] for row in each)) for each in reach]
        written = []
        for group in parents_first(8, parents.__getitem__):
            written += group
            assert group == [row for row in sorted(reach[group[0]]) if group[0] in reach[row]]
            assert reach[group[0]] <= set(written)
        assert sorted(written) == list(range(8))


def test_rows_may_come_before_their_parents(load, empty_db, stored):
    empty_db.sql(STAFF)
    empty_db.sql("INSERT INTO staff VALUES (9, NULL)")
    assert "Imported 8 rows" in load("id,boss\n1,2\n2,3\n4,5\n5,6\n7,7\n8,9\n6,4\n3,\n")
    load('{"id": 10, "boss": "11"}\n{"id": 12}\n{"boss": 10.0, "id": 11}\n', "more.jsonl")
    assert stored("SELECT count(*), sum(boss) FROM staff") == "[[12, 57.0]]"


def test_an_orphan_is_refused_by_its_line(load, empty_db, stored):
    empty_db.sql(STAFF)
    output = load("id,boss\n1,4\n2,99\n3,\n4,\n", status=1)
    assert "line 3: the row was refused: FOREIGN KEY constraint failed" in output
    assert "all the rows above line 3, and some below it" in output
    assert stored("SELECT id FROM staff ORDER BY 1") == "[[1], [4]]"


def test_triggers_fire_once_and_keep_their_own_conflict_clauses(load, pipe, stored):
    pipe("""
        CREATE TABLE staff (name); CREATE TABLE seen (name UNIQUE, times);
        CREATE TRIGGER screen BEFORE INSERT ON staff BEGIN
          SELECT RAISE(IGNORE) WHERE new.name = 'skip';
          SELECT RAISE(FAIL, 'no') WHERE new.name = 'no';
          INSERT OR IGNORE INTO seen VALUES (new.name, 0);
          UPDATE seen SET times = times + 1 WHERE name = new.name;
        END;
    """)
    output = load("name\na\nskip\na\n")
    assert "A trigger skipped 1 row." in output
    assert "Imported 2 rows" in output
    assert "the first 1 row, up to line 2," in load("name\nb\nno\n", status=1)
    assert stored("SELECT * FROM seen ORDER BY 1") == "[['a', 2], ['b', 1]]"
    assert stored("SELECT * FROM staff ORDER BY 1") == "[['a'], ['a'], ['b']]"
