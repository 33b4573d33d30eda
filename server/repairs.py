"""Rebuilds unique values and materialized views after a repair has changed their rows.

A row that was put back or outvoted went through no statement. Whatever was derived meanwhile may
lack it, or hold its damaged value.
"""

import asyncio
from contextlib import suppress

from quorlite.coordinator.requests import Requests
from quorlite.nodes.losses import Losses
from quorlite.protocol import limits
from quorlite.protocol.errors import QuorliteError
from quorlite.protocol.operations import Settings, SqlStatement
from quorlite.query.engine import Engine
from quorlite.query.execute.schema_cache import SchemaCache
from quorlite.query.parse.tokens import quoted


async def rebuild_after_repairs(
    losses: Losses, schemas: SchemaCache, sql: Engine, requests: Requests
) -> None:
    while True:
        await losses.until_repaired()
        await asyncio.sleep(limits.REPAIR_SECONDS)
        repaired = dict(losses.repaired)
        with suppress(QuorliteError):
            shared = await schemas.current()
            bases = {
                (database, schema.base_of(relation).name): None
                for database, schema in shared.databases.items()
                for relation in schema.relations.values()
                if any(table.id in repaired for table in relation.tables)
                and (relation.name != "kv" or not database)
            }
            statements = [
                SqlStatement(
                    sql=f"REINDEX main.{quoted(name)}", settings=Settings(database=database or None)
                )
                for database, name in bases
            ]
            await requests.atomic([await sql.parse(statement) for statement in statements])
            losses.forget_repairs(repaired)
