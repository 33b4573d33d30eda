import json
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import pytest

import quorlite


def test_finding_and_cancelling_the_holder_of_a_lock(cli, cluster, db, prefix):
    key = f"{prefix}\x1b[2J"

    def waits():
        with urlopen(cluster.urls["n3"] + "/v1/activity") as answer:
            return [wait for wait in json.load(answer)["waits"] if prefix in wait["lock"]]

    with ThreadPoolExecutor() as pool, db.transaction() as holder:
        holder.put(key, 10)
        holder.sql("SELECT '\x1b[2J',\n  2")
        waiter = pool.submit(db.add, key, 1)
        while not (found := waits()):
            assert not waiter.done()
        [held_by] = found[0]["holders"]
        lines = cli.succeeds("activity").splitlines()
        listed, wait = [" ".join(line.split()) for line in lines if f"{held_by} " in line]
        assert listed.startswith(f"{held_by} transaction ")
        assert listed.endswith(r"SELECT '\u001b[2J', 2")
        assert wait.endswith(rf"{held_by} the key '{prefix}\x1b[2J' (exclusive)")

        assert cli.succeeds("cancel", held_by) == f"Cancelled {held_by}.\n"
        assert waiter.result() == 1
        with pytest.raises(quorlite.Cancelled):
            holder.get(key)
        holder.rollback()
    assert held_by not in [
        each["id"] for each in json.loads(cli.succeeds("activity", "--json"))["transactions"]
    ]
    assert "No open transaction" in cli.fails("cancel", held_by)
