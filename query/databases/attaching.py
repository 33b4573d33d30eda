"""Runs ATTACH, DETACH, CREATE DATABASE and DROP DATABASE.

A node cannot see a program's files. So ATTACH never makes a database, as SQLite's would: a program
that has the file would be given an empty one, and a program that wants a file would get none.
"""

import shlex
from collections.abc import Awaitable, Callable
from functools import lru_cache
from random import Random

import msgspec
from msgspec.structs import replace

from quorlite.coordinator.transaction import Transaction
from quorlite.protocol.errors import BadRequest, SqlError
from quorlite.protocol.operations import MOST_ATTACHED, Settings
from quorlite.query.commands.connection import change_setting
from quorlite.query.execute.session import StatementSession
from quorlite.query.parse.attachments import MEMORY, DatabaseCommand, file_name_in
from quorlite.query.parse.tokens import Tokens, folded, literal
from quorlite.query.schema.databases import Place, empty_database, with_attached
from quorlite.query.schema.renaming import MAIN, TEMP
from quorlite.query.scratch.results import Result
from quorlite.query.write.private_databases import drop_tables_of
from quorlite.query.write.schema_writes import write_schema

NAME_BYTES = 255
# The attachments go with every statement, and leave room for the other settings.
ATTACHED_BYTES = 3000

# Such a function gives the text that an expression of the statement comes to.
Evaluate = Callable[[Tokens], Awaitable[str]]


def places_in(settings: Settings) -> tuple[Place, ...]:
    """Return a connection's databases, in the order in which names are looked for."""
    return _places(settings.database or "", tuple(settings.attached.items()))


@lru_cache(maxsize=256)
def _places(main: str, attached: tuple[tuple[str, str], ...]) -> tuple[Place, ...]:
    places = [Place(TEMP, TEMP, is_private=True), Place(MAIN, main)]
    for alias, text in attached:
        file = file_name_in(text)
        places.append(Place(alias, file.name, file.is_private, file.read_only))
    aliases = {folded(place.alias) for place in places}
    if not len(places) == len(aliases) == len({(p.name, p.is_private) for p in places}):
        raise BadRequest("`settings.attached` has an alias or a database twice.")
    return tuple(places)


class Attaching:
    """Runs one such statement."""

    def __init__(self, session: StatementSession, evaluate: Evaluate, random: Random) -> None:
        self._session = session
        self._evaluate = evaluate
        self._random = random

    async def run(self, command: DatabaseCommand) -> Result:
        text = await self._evaluate(command.name)
        if command.verb == "ATTACH":
            return await self._attach(text, await self._evaluate(command.alias))
        if command.verb == "DETACH":
            return await self._detach(text)
        await self._session.hold_schema(exclusive=True)
        change = self._create if command.verb == "CREATE" else self._drop
        await change(file_name_in(text).name, command.is_conditional)
        return Result()

    async def _attach(self, text: str, alias: str) -> Result:
        session, file = self._session, file_name_in(text)
        places, attached = places_in(session.settings), session.settings.attached
        if len(attached) == MOST_ATTACHED:
            raise SqlError(f"too many attached databases - max {MOST_ATTACHED}")
        if any(folded(place.alias) == folded(alias) for place in places):
            raise SqlError(f"database {alias} is already in use")
        if file.is_private:
            session.private.require_item()
            text = f"{MEMORY}{self._random.getrandbits(64):x}"
        elif any(place.name == file.name and not place.is_private for place in places):
            raise SqlError("database is already attached")
        # Whatever drops it later is met by the statements that use it, so this needs no lock.
        elif file.name not in (session.context.schema or await session.schemas.current()).databases:
            raise _not_in_cluster(file.name)
        attached = {**attached, alias: text}
        if len(msgspec.json.encode(attached)) > ATTACHED_BYTES:
            raise SqlError(f"the attached databases' names may have {ATTACHED_BYTES:,} bytes")
        return self._with(attached)

    async def _detach(self, alias: str) -> Result:
        session = self._session
        places = {folded(place.alias): place for place in places_in(session.settings)}
        if (place := places.get(folded(alias))) is None:
            raise SqlError(f"no such database: {alias}")
        if place.alias in (MAIN, TEMP):
            raise SqlError(f"cannot detach database {alias}")
        is_stored = place.is_private and place.name in session.private.contents.schemas
        if is_stored and isinstance(session.txn, Transaction):
            await session.read_private(exclusive=True)
            await drop_tables_of(session, place)
            private = session.private.contents
            schemas = {name: each for name, each in private.schemas.items() if name != place.name}
            session.store_private(replace(private, schemas=schemas))
        return self._with({a: n for a, n in session.settings.attached.items() if a != place.alias})

    def _with(self, attached: dict[str, str]) -> Result:
        change_setting(self._session, "attached", attached)
        return Result(settings={"attached": attached})

    async def _create(self, name: str, is_conditional: bool) -> None:
        shared = self._session.shared
        if name.startswith(MEMORY) or "\0" in name or len(name.encode()) > NAME_BYTES:
            raise SqlError(
                f"a database's name has 1 to {NAME_BYTES} bytes and no NUL, and is not {MEMORY}"
            )
        if name in shared.databases and is_conditional:
            return
        # Their tables' flat names must differ.
        for other in (each for each in shared.databases if folded(each) == folded(name)):
            raise SqlError(f"database {literal(other)} already exists")
        new = {name: empty_database(len(shared.relations["kv"].shards))}
        await write_schema(self._session, with_attached(shared, dict(shared.attached) | new))

    async def _drop(self, name: str, is_conditional: bool) -> None:
        session = self._session
        if name in session.shared.databases:
            await drop_tables_of(session, Place(MAIN, name))
            session.enter(None)
            others = {each: schema for each, schema in session.shared.attached if each != name}
            await write_schema(session, with_attached(session.shared, others))
        elif not is_conditional:
            raise SqlError(f"no such database: {literal(name[:NAME_BYTES])}")


def _not_in_cluster(name: str) -> SqlError:
    name, in_shell = literal(name[:NAME_BYTES]), shlex.quote(name[:NAME_BYTES])
    failure = SqlError(
        f"unable to open database: {name} is not in this cluster, and a node cannot open your "
        f"files. Run CREATE DATABASE {name} once. If the file has data, load it with "
        f"`quorlite import --database {in_shell} FILE`."
    )
    failure.sqlite_code = "SQLITE_CANTOPEN"
    return failure
