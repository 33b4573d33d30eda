"""The schema as of a version that a request names."""

import sys

from quorlite.coordinator.snapshot import Snapshot
from quorlite.protocol.operations import SqlStatement
from quorlite.query.schema.model import Schema
from quorlite.server.node import Coordinator

_READS_THE_SCHEMA = SqlStatement(sql="PRAGMA table_info(kv)")


async def schema_at(node: Coordinator, version: int) -> Schema:
    snapshot = await Snapshot.take(node.cluster, version)
    await (await node.sql.parse(_READS_THE_SCHEMA)).run(snapshot, sys.maxsize)
    schema: Schema = snapshot.context.schema
    return schema
