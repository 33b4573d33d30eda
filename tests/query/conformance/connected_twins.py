"""Twins whose cluster is spoken to as by one connection, which has a lease and attachments."""

import re
from contextlib import contextmanager
from itertools import count

from simulated_twins import SimulatedTwins

from support import Cluster

_CREATE = re.compile(r"(CREATE (?:UNIQUE )?\w+) ('.*?'|\w+)")
_files = count()


class ConnectedTwins(SimulatedTwins):
    """SQLite makes its attached files in the working directory."""

    def __init__(self, sim, lease):
        super().__init__(sim)
        sim.run(sim["n1"].atomic({"op": "grant", "lease": lease, "ttl": 1e6}))
        self.settings["lease"] = lease

    def attach(self, name, alias):
        assert not self.ask_cluster("CREATE DATABASE IF NOT EXISTS ?", [name]).error
        self.script(f"ATTACH '{name}' AS {alias}")

    def compare_tables(self):
        for database, name, *_ in self.sqlite.execute("PRAGMA table_list").fetchall():
            if name != "kv" and not name.startswith("sqlite_"):
                self.check(f'SELECT * FROM "{database}"."{name}"')

    def compare_schemas(self):
        for _, database, _ in self.sqlite.execute("PRAGMA database_list").fetchall():
            listing = f'"{database}".sqlite_master'
            self.check(f"SELECT type, name, tbl_name, sql FROM {listing} WHERE name <> 'kv'")

    def _send(self, body):
        answer = super()._send(body)
        self.settings |= answer.get("settings", {})
        return answer


class SpreadTwins(ConnectedTwins):
    """Puts the tables that generated statements create in `temp` and `aux`, beside namesakes."""

    def __init__(self, sim, lease, homes):
        """What `homes` does not place goes in `aux`."""
        super().__init__(sim, lease)
        self._homes = homes
        self.attach(f"aux{next(_files)}.db", "aux")
        hidden = {"temp": "main", "main": "aux"}
        for sql in (
            *(f"CREATE TABLE {hidden[home]}.{name} AS SELECT 1 id" for name, home in homes.items()),
            # Every write then runs on the combined schema.
            "CREATE TABLE idle (a)",
            "CREATE TEMP TRIGGER idle AFTER DELETE ON idle BEGIN SELECT 1; END",
        ):
            super().check(sql)

    def check(self, sql, params=(), **options):
        if made := _CREATE.match(sql):
            table = re.search(r" ON (\w+)", sql)[1] if "INDEX" in made[1] else made[2]
            home = self._homes.get(table, "aux")
            sql = f"{made[1]} {home}.{sql[made.start(2) :]}"
            if home == "temp":
                sql = re.sub(r" WITH \([^)]*(?:replicas|nodes) = [^)]*\)", "", sql)
        return super().check(sql, params, **options)


@contextmanager
def connected_twins(seed=0, homes=None, nodes=3):
    with Cluster(nodes=nodes, seed=seed) as sim:
        twins = ConnectedTwins(sim, "a") if homes is None else SpreadTwins(sim, "a", homes)
        try:
            yield twins
        finally:
            twins.close()
