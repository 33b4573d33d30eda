"""Random batches of statements, BEGIN and COMMIT among them, end as they do on SQLite."""

import sqlite3
from contextlib import closing
from random import Random

import pytest
from hrana_client import Stream, batch, negated, ok, plain_rows

from support import simulated

SCHEMA = [
    "CREATE TABLE parents (id INTEGER PRIMARY KEY)",
    "CREATE TABLE children (parent REFERENCES parents DEFERRABLE INITIALLY DEFERRED)",
]
BEGINS = ["BEGIN", "begin immediate;", "BEGIN EXCLUSIVE TRANSACTION", "BEGIN TRANSACTION named"]
CONTROL = [*BEGINS, "COMMIT", "END TRANSACTION", "ROLLBACK"]
CONTENTS = "SELECT 0, id FROM parents UNION ALL SELECT 1, parent FROM children ORDER BY 1, 2"
INSIDE = [
    *(f"{verb} {name}" for verb in ("SAVEPOINT", "RELEASE", "ROLLBACK TO") for name in "aAb"),
    *["INSERT INTO parents VALUES ({})", "INSERT INTO children VALUES ({})"] * 2,
    "INSERT OR FAIL INTO parents VALUES ({}), ({})",
    *["DELETE FROM parents WHERE id = {}", "DELETE FROM children"] * 2,
    "PRAGMA foreign_keys",
    CONTENTS,
]


def random_steps(random):
    """Steps, each with the earlier one that must have succeeded, or failed to, for it to run."""

    def statements(choices):
        texts = random.choices(choices, k=random.randint(1, 4))
        return [sql.format(random.randrange(4), random.randrange(4)) for sql in texts]

    if random.random() < 0.5:
        return [(None, True, sql) for sql in statements(INSIDE + CONTROL)]
    chain = [*statements(INSIDE), "COMMIT"]
    steps = [(before, True, sql) for before, sql in enumerate(chain)]
    return [(None, True, random.choice(BEGINS)), *steps, (len(chain), False, "ROLLBACK")]


def on_sqlite(connection, steps):
    """Each step's rows, its error's message, or None."""
    outcomes = []
    for earlier, wanted, sql in steps:
        try:
            runs = earlier is None or isinstance(outcomes[earlier], list) == wanted
            outcomes.append([list(row) for row in connection.execute(sql)] if runs else None)
        except sqlite3.Error as error:
            outcomes.append(str(error))
    return outcomes


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in (1, 2, 3))])
@simulated(nodes=1, replicas=1)
async def test_random_batches(sim, seed):
    random, stream = Random(seed), Stream(sim["n1"])
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as connection:
        for sql in [*SCHEMA, "PRAGMA foreign_keys = 1"]:
            connection.execute(sql)
            await stream.run(sql)
        for _ in range(400 if seed else 60):
            # Inside a transaction SQLite ignores this, so there it cannot be the judge.
            if not connection.in_transaction:
                connection.execute(setting := f"PRAGMA foreign_keys = {random.randrange(4)}")
                await stream.run(setting)
            steps = random_steps(random)
            sent = [
                sql if earlier is None else (ok(earlier) if wanted else negated(ok(earlier)), sql)
                for earlier, wanted, sql in steps
            ]
            result = await stream.ask(batch(*sent))
            outcomes = [
                error["message"] if error else done and plain_rows(done)
                for done, error in zip(result["step_results"], result["step_errors"], strict=True)
            ]
            assert outcomes == on_sqlite(connection, steps), steps
            assert await stream.run(CONTENTS) == on_sqlite(connection, [(None, True, CONTENTS)])[0]
            assert await stream.is_autocommit() != connection.in_transaction, steps
