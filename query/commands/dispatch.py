"""Runs each PRAGMA, VACUUM and statement on a savepoint.

A PRAGMA that has rows gets them from `Commands._answer`, which serves its table form too.
"""

from collections.abc import Mapping
from typing import cast

import msgspec

from quorlite.protocol.answers.data import SettingValue
from quorlite.protocol.messages import Progress
from quorlite.query.analysis.compile import CompiledStatement, check, names_reached, perform
from quorlite.query.commands.connection import change_setting, database_rows
from quorlite.query.commands.fixed_pragmas import (
    OwnFile,
    as_sqlite_reads,
    check_can_set,
    columns_of,
    fixed_rows,
)
from quorlite.query.commands.integrity import IntegrityCheck
from quorlite.query.commands.placement import PLACEMENT_COLUMNS, placement_rows
from quorlite.query.execute.session import StatementSession
from quorlite.query.parse.commands import (
    CHECKING_PRAGMAS,
    CONNECTION_PRAGMAS,
    STORED_PRAGMAS,
    TIMEOUT_PRAGMAS,
    Command,
)
from quorlite.query.parse.statement import Statement
from quorlite.query.parse.tokens import tokenize
from quorlite.query.scratch.authorizer import READING_PRAGMAS
from quorlite.query.scratch.database import ScratchPool
from quorlite.query.scratch.pragma_tables import PREFIX, PragmaAnswer, pragma_tables
from quorlite.query.scratch.results import Result, result_of
from quorlite.query.write.backfill import Fill
from quorlite.query.write.schema_writes import write_schema


class Commands:
    """Runs such statements in one session."""

    def __init__(
        self,
        session: StatementSession,
        pool: ScratchPool,
        fill: Fill,
        own_file: OwnFile,
        reports: Mapping[str, Progress],
    ) -> None:
        self._session = session
        self._pool = pool
        self._fill = fill
        self._own_file = own_file
        self._reports = reports

    async def run(self, statement: Statement, room: int) -> Result:
        command, txn = statement.command, self._session.txn
        assert command
        if command.verb == "PRAGMA" and command.name in READING_PRAGMAS:
            return await self._ask_scratch(statement, room)
        if command.verb == "PRAGMA" and command.name == "table_placement":
            rows = await placement_rows(self._session, command.value or "")
            return result_of(PLACEMENT_COLUMNS, rows, room)
        if command.verb == "PRAGMA" and command.name == "cluster_databases":
            await self._session.hold_schema()
            return result_of(["name"], [(name,) for name, _ in self._session.shared.attached], room)
        if command.verb == "PRAGMA":
            return await self._pragma(command, room)
        if command.verb == "SAVEPOINT":
            txn.open_savepoint(command.name)
        elif command.verb == "RELEASE":
            txn.savepoints.release(command.name)
        elif command.verb == "ROLLBACK":
            txn.roll_back_to(command.name)
        # VACUUM has nothing to do, since each node reuses its own free pages.
        return Result()

    async def tables_of(self, compiled: CompiledStatement) -> dict[str, PragmaAnswer]:
        """Answer for the tables like pragma_user_version that a statement or its triggers name."""
        triggers = (tokenize(trigger.sql) for trigger in compiled.effects.triggers)
        texts, schema = (compiled.statement.tokens, *triggers), self._session.schema
        named = {name for tokens in texts for name in names_reached(tokens, schema)}
        wanted = (name for name in pragma_tables() if PREFIX + name in named)
        return {name: await self._answer(name, None) for name in wanted}

    async def _ask_scratch(self, statement: Statement, room: int) -> Result:
        await self._session.hold_schema()
        schema = self._session.schema
        async with self._pool.to_compile(schema) as scratch:

            def answer() -> Result:
                columns = [name for name, _ in check(scratch, statement)]
                return result_of(columns, perform(scratch, statement), room)

            return await scratch.run(answer)

    async def _pragma(self, command: Command, room: int) -> Result:
        name, value = command.name, command.value
        changed: dict[str, SettingValue] | None = None
        if value is not None and name in CONNECTION_PRAGMAS:
            number = as_sqlite_reads(name, value)
            changed = {name: number if name in TIMEOUT_PRAGMAS else bool(number)}
            change_setting(self._session, name, changed[name])
        elif value is not None and name in STORED_PRAGMAS:
            await self._store(name, as_sqlite_reads(name, value))
        elif value is not None:
            check_can_set(name, value)
        result = Result()
        if columns := columns_of(name, None if name in CHECKING_PRAGMAS else value):
            result = result_of(columns, (await self._answer(name, value))(value), room)
        result.settings = changed
        return result

    async def _answer(self, name: str, argument: str | None) -> PragmaAnswer:
        """Find out a PRAGMA's rows. If `argument` is None, the answer must serve for any."""
        if name == "database_list":
            return lambda _: database_rows(self._session.settings)
        if name in CHECKING_PRAGMAS:
            checker = IntegrityCheck(self._session, self._pool, self._fill, self._reports)
            return await checker.run(argument, with_entries=name == "integrity_check")
        value = await self._value_of(name)
        rows = fixed_rows(name, self._own_file) if value is None else [(value,)]
        return lambda _: rows

    async def _value_of(self, name: str) -> int | None:
        """Return a PRAGMA's value if that belongs to the connection or the database."""
        session = self._session
        if name == "data_version":
            return await session.version()
        if name in CONNECTION_PRAGMAS:
            chosen = session.txn.connection.pragmas.get(name, getattr(session.settings, name))
            if chosen is not None:
                return int(cast(int, chosen))
            if name == "busy_timeout":
                return round(session.cluster.limits.lock_timeout_seconds * 1000)
        elif name not in (*STORED_PRAGMAS, "schema_version"):
            return None
        await session.hold_schema()
        schema = session.shared if name == "foreign_keys" else session.schema
        return int(getattr(schema, "revision" if name == "schema_version" else name))

    async def _store(self, name: str, number: int) -> None:
        session = self._session
        await session.hold_schema(exclusive=True)
        if getattr(schema := session.schema, name) != number:
            new = msgspec.structs.replace(schema, revision=schema.revision + 1, **{name: number})
            await write_schema(session, new)
