"""Serves the route behind `quorlite cluster set`."""

from dataclasses import dataclass
from typing import Any

import msgspec

from quorlite.coordinator.outcome import outcome_at
from quorlite.coordinator.snapshot import Snapshot
from quorlite.coordinator.transaction import Transaction
from quorlite.protocol import api
from quorlite.protocol.answers.cluster import ForeignKeysSet
from quorlite.protocol.operations import Settings, SqlStatement
from quorlite.query.execute.session import StatementSession
from quorlite.query.write.foreign_key_setting import set_foreign_keys
from quorlite.server.api.route import Route, RouteInput
from quorlite.server.node import Coordinator


class _Rows(msgspec.Struct):
    rows: list[list[Any]]


@dataclass
class _Switch:
    """Sets foreign keys as the one operation of a transaction, which is retried as any other is."""

    node: Coordinator
    on: bool
    writes = locks_exclusively = reads = True
    nowait = inserts = False
    busy_seconds: float | None = None

    def ids_wanted(self) -> None:
        return None

    def claims(self) -> None:
        return None

    async def run(self, txn: Transaction | Snapshot, room: int) -> bytes:
        async def ask(sql: str, database: str) -> list[list[Any]]:
            settings = Settings(database=database or None)
            query = await self.node.sql.parse(SqlStatement(sql=sql, settings=settings))
            answer = outcome_at(0, await query.run(txn, room)).results
            return msgspec.json.decode(answer, type=_Rows).rows

        session = StatementSession(self.node.cluster, self.node.schemas, txn)
        return msgspec.json.encode(await set_foreign_keys(session, self.on, ask))


async def set_default(node: Coordinator, request: RouteInput) -> object:
    outcome = await node.requests.atomic([_Switch(node, request.body.foreign_keys)])
    [cascades] = msgspec.json.decode(outcome.results)
    return {"cascades": cascades}


ROUTES = (
    Route(
        "POST",
        "/v1/cluster/set",
        "Turn foreign keys off by default, or on if no row is an orphan",
        ForeignKeysSet,
        set_default,
        body=api.ForeignKeysSetting,
        administers=True,
    ),
)
