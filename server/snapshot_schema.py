"""The schema as of a version that a request names."""

import sys

from quorlite.coordinator.snapshot import Snapshot
from quorlite.protocol.errors import BadRequest
from quorlite.protocol.operations import SqlStatement
from quorlite.query.schema import Schema
from quorlite.server.node import Coordinator

_READS_THE_SCHEMA = SqlStatement(sql="PRAGMA table_info(kv)")


async def schema_at(node: Coordinator, version: int) -> Schema:
    council = node.cluster.council
    # Commits could still be stamped below a version that the clock has not reached.
    if version > council.reached and version > await council.snapshot():
        raise BadRequest("`version` must be that of a snapshot of this cluster.")
    snapshot = Snapshot(node.cluster, version)
    await (await node.sql.parse(_READS_THE_SCHEMA)).run(snapshot, sys.maxsize)
    schema: Schema = snapshot.context.schema
    return schema
