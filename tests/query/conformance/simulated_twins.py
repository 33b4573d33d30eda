"""Five simulated nodes beside one SQLite."""

from contextlib import contextmanager
from unittest.mock import patch

import apsw
from twins import Difference, Twins

from quorlite.nodes.sqlite import define
from quorlite.protocol.errors import ConstraintViolation
from support import Cluster


class SimulatedTwins(Twins):
    """Statements go to the node `via`. A Difference lists the writes that led to it."""

    def __init__(self, sim):
        super().__init__(self._send)
        self.sim = sim
        self.via = "n1"
        # What the function today() gives, to both.
        self.today = -7
        self._txn = None
        self._history = []

    def check(self, sql, params=(), **options):
        try:
            return super().check(sql, params, **options)
        except Difference as difference:
            raise Difference(";\n".join([*self._history, str(difference)])) from None
        finally:
            if not sql.startswith(("SELECT", "WITH")):
                self._history.append(sql + (f" /* {params} */" if params else ""))

    @contextmanager
    def transaction(self, ending="COMMIT"):
        self._txn = self.sim.run(self.sim[self.via].begin())
        self.sqlite.execute("BEGIN")
        self._history.append("BEGIN")
        yield
        txn, self._txn = self._txn, None
        self._history.append(ending)
        refusal = self.ask_sqlite(ending).error
        if refusal:
            self.sqlite.execute("ROLLBACK")
        try:
            self.sim.run(txn.commit() if ending == "COMMIT" else txn.rollback())
        except ConstraintViolation as violation:
            if refusal != (violation.code, violation.message):
                raise Difference(";\n".join([*self._history, violation.message])) from None
        else:
            if refusal:
                raise Difference(";\n".join([*self._history, f"only SQLite gives {refusal}"]))

    def snapshot(self):
        """Twins that go on showing the present, whatever is written to these."""
        frozen = SimulatedTwins(self.sim)
        frozen._txn = self.sim.run(self.sim[self.via].begin(read_only=True))
        frozen._history, frozen.strategies = self._history, self.strategies
        with frozen.sqlite.backup("main", self.sqlite, "main") as copying:
            copying.step()
        self._history.append("/* the snapshot */")
        return frozen

    def _send(self, body):
        target = self._txn or self.sim[self.via]
        return self.sim.run(target.sql(body.pop("sql"), **body))


@contextmanager
def simulated_twins(seed=0):
    def with_today(connection):
        define(connection, "today", lambda: twins.today, 0)

    with (
        patch.object(apsw, "connection_hooks", [with_today]),
        Cluster(nodes=5, replicas=3, seed=seed) as sim,
    ):
        twins = SimulatedTwins(sim)
        try:
            yield twins
        finally:
            twins.close()
