"""Runs a statement on whichever of its connection's databases it names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from msgspec import structs

from quorlite.coordinator.transaction import Transaction
from quorlite.protocol.errors import (
    ConstraintViolation,
    SqlError,
    Unsupported,
    query_only_failure,
)
from quorlite.protocol.items import Values
from quorlite.protocol.operations import Settings
from quorlite.protocol.runtime import Workers
from quorlite.query.analysis import foreign_key_check
from quorlite.query.analysis.own_functions import check_definition
from quorlite.query.analysis.resolution import resolve
from quorlite.query.commands.fixed_pragmas import columns_of
from quorlite.query.databases import definitions
from quorlite.query.databases.attaching import Attaching, places_in
from quorlite.query.execute.session import Scope, StatementSession
from quorlite.query.parse.attachments import file_name_in
from quorlite.query.parse.commands import CHECKING_PRAGMAS, Command
from quorlite.query.parse.statement import DEFINITIONS, Statement, parse
from quorlite.query.parse.table_names import Subject, name_at, subject_of
from quorlite.query.parse.tokens import Tokens, folded, quoted, source_text, unquoted
from quorlite.query.schema.databases import DESCRIBING_PRAGMAS, Databases
from quorlite.query.schema.model import Definition
from quorlite.query.schema.renaming import MAIN, TEMP, without_flat_names
from quorlite.query.scratch.database import Purpose
from quorlite.query.scratch.results import Result, result_of
from quorlite.query.services import Services
from quorlite.query.statement_runner import StatementRunner
from quorlite.query.write.ddl import refuse_name_of_kv

# A longer statement is gone through off the event loop.
QUICK_CHARACTERS = 8000
_SAVEPOINT = "quorlite definition"
_OF_A_TABLE = (*CHECKING_PRAGMAS, foreign_key_check.PRAGMA, "table_placement")


def has_other_databases(settings: Settings | None) -> bool:
    """Say whether a connection may see anything but the cluster's own database."""
    return settings is not None and bool(settings.lease or settings.attached or settings.database)


def drops_private(statement: Statement, settings: Settings | None) -> bool:
    """Say whether a statement may detach a private database, which is then deleted."""
    attached = settings.attached.values() if settings and statement.verb == "DETACH" else ()
    return any(file_name_in(text).is_private for text in attached)


def needs_routing(statement: Statement, settings: Settings) -> bool:
    if statement.names_database:
        return True
    return has_other_databases(settings) and (not statement.command or statement.command.reads)


class Router:
    """Puts a session in the scope that a statement needs, and has a runner run it there."""

    def __init__(
        self,
        services: Services,
        session: StatementSession,
        runner: StatementRunner,
        workers: Workers,
        room: int,
    ) -> None:
        self._services = services
        self._session = session
        self._runner = runner
        self._workers = workers
        self._room = room
        self._places = places_in(session.settings)
        # This is the last query or write that was run, as it was rewritten.
        self.resolved: Statement | None = None

    async def run(self, statement: Statement, describes: bool) -> Result:
        session = self._session
        await session.read_private()
        if statement.database_command:
            evaluate = partial(self._text_of, statement)
            attaching = Attaching(session, evaluate, self._services.random)
            return Result() if describes else await attaching.run(statement.database_command)
        self._enter(MAIN)
        with self._in_users_words():
            if not (statement.command or statement.verb in DEFINITIONS):
                return await self._runner.run(await self._enter_for(statement))
            if describes:
                return await self._runner.run(statement)
            if statement.command:
                return await self._command(statement, statement.command)
            if statement.verb in ("ANALYZE", "REINDEX"):
                return await self._maintain(statement)
            if not (subject := subject_of(statement.tokens)):
                return await self._runner.run(statement)
            with _undone_on_failure(session.transaction):
                return await self._define(statement, subject)

    @property
    def _databases(self) -> Databases:
        return self._session.databases

    def _enter(self, home: str | None, written: frozenset[str] = frozenset()) -> None:
        self._session.enter(Scope(self._places, home, written))
        self._databases.check_exists(home or MAIN)

    def _check_can_write(self, database: str) -> None:
        if self._databases.places[database].read_only:
            raise query_only_failure()

    @contextmanager
    def _in_users_words(self) -> Iterator[None]:
        try:
            yield
        except (SqlError, ConstraintViolation, Unsupported) as error:
            scope = self._session.scope
            message = error.problem if isinstance(error, SqlError) else error.message
            if scope and scope.home is None:
                message = without_flat_names(message, self._databases.places)
            elif scope and scope.home != MAIN and self.resolved:
                message = message.replace("no such table: main.", f"no such table: {scope.home}.")
                message = message.replace("no such column: main.", f"no such column: {scope.home}.")
            # A place in the rewritten text would mislead.
            if not isinstance(error, SqlError) or not (scope and scope.home == MAIN):
                error.message, error.args = message, (message,)
                if isinstance(error, SqlError):
                    error.problem, error.place = message, None
            raise

    async def _text_of(self, statement: Statement, expression: Tokens) -> str:
        """Work out a name in an ATTACH or the like, where a bare word is taken for a string."""
        if len(expression) == 1 and expression[0].is_name:
            return unquoted(expression[0])
        # The first column numbers the parameters as the statement does.
        before = (t for t in statement.parameter_tokens if t.start < expression[0].start)
        after = (t for t in statement.parameter_tokens if t.start > expression[-1].start)
        columns = [*(token.text for token in before), ""]
        place = len(columns) - 1
        columns[place] = f"CAST(ifnull({source_text(statement.text, expression)}, '') AS TEXT)"
        columns += (token.text for token in after if token.start >= expression[-1].end)
        result = await self._runner.plain().run(parse(f"SELECT {', '.join(columns)}"))
        return str(result.decoded_rows()[0][place])

    async def _enter_for(self, statement: Statement) -> Statement:
        """Enter the scope of a query or a write, and return what is to run in it."""
        cache, databases = self._services.resolved, self._databases
        if (resolved := cache.get((databases, statement))) is None:
            work = partial(resolve, statement, databases)
            is_quick = len(statement.text) < QUICK_CHARACTERS
            resolved = work() if is_quick else await self._workers.start(work)
            cache.put((databases, statement), resolved, len(statement.text))
        if resolved.passes_main:
            await self._pass_main()
        for database in resolved.used:
            databases.check_exists(database)
        self._enter(resolved.home, resolved.written)
        self.resolved = resolved.statement
        kept = [databases.schemas[name] for name, p in databases.places.items() if p.read_only]
        if kept and statement.writes:
            for name in resolved.written if resolved.home else ():
                self._check_can_write(name)
            written = (await self._runner.check(resolved.statement)).effects.written
            if any(t.name != "kv" and t.table.id in each.by_id for t in written for each in kept):
                raise query_only_failure()
        return resolved.statement

    async def _pass_main(self) -> None:
        """Make sure of the names that `main` lacks, for which no marker can vouch."""
        self._enter(MAIN)
        await self._session.hold_schema()
        for database in self._databases.places:
            self._databases.check_exists(database)

    async def _holder_of(self, name: str, kind: str = "table") -> str:
        """Return the database that has an object, or `main` if none has."""
        holder = self._databases.search(folded(name), kind)
        if holder not in (TEMP, MAIN):
            await self._pass_main()
        return holder or MAIN

    async def _command(self, statement: Statement, command: Command) -> Result:
        name, value = command.name, command.value
        database = command.database and folded(command.database)
        if database and database not in self._databases.places:
            raise SqlError(f"unknown database {command.database}")
        if not database and value and name in (*_OF_A_TABLE, *DESCRIBING_PRAGMAS):
            kind = "index" if name in ("index_info", "index_xinfo") else "table"
            database = await self._holder_of(value, kind)
        if name == "table_list" or (name in DESCRIBING_PRAGMAS and database not in (MAIN, None)):
            return await self._describe(command, database)
        is_count = value is None or value.lstrip("+-").isdigit()
        if name in CHECKING_PRAGMAS and not command.database and is_count:
            return await self._check_all(statement)
        self._enter(database or MAIN)
        if statement.writes:
            self._check_can_write(database or MAIN)
        return await self._runner.run(statement)

    async def _describe(self, command: Command, database: str | None) -> Result:
        session, name = self._session, command.name
        self._enter(database or MAIN)
        await session.hold_schema()
        self._enter(None)
        with self._services.pool.borrow(Purpose.COMPILE, session.schema) as scratch:

            def rows() -> list[Values]:
                return scratch.apart_tables.apart.pragma(name, command.value, command.database)

            return result_of(columns_of(name, command.value), await scratch.run(rows), self._room)

    async def _check_all(self, statement: Statement) -> Result:
        problems: list[Values] = []
        for database in self._databases.places:
            self._enter(database)
            result = await self._runner.run(statement)
            # Each database's check names the nodes that have lost data.
            known = {("ok",), *problems}
            problems += (row for row in result.decoded_rows() if row not in known)
        return result_of(result.columns, problems or [("ok",)], self._room)

    async def _maintain(self, statement: Statement) -> Result:
        """Run an ANALYZE or a REINDEX. Nothing rebuilds a private database, so it is left out."""
        databases, verb = self._databases, statement.verb
        named, end = name_at(statement.tokens, 1) or (None, 1)
        chosen, argument = list(databases.places), ""
        if end < len(statement.tokens):
            return await self._runner.run(statement)
        if named and named.database:
            if named.database.name not in databases.places:
                raise SqlError(f"unknown database {unquoted(named.database)}")
            chosen, argument = [named.database.name], f"main.{named.token.text}"
        elif named and verb == "ANALYZE" and named.token.name in databases.places:
            chosen = [named.token.name]
        elif named:
            name, argument = named.token.name, named.token.text
            if kind := next((k for k in ("table", "index") if databases.search(name, k)), None):
                chosen = [await self._holder_of(name, kind)]
        for database in chosen:
            self._enter(database)
            place = self._databases.places[database]
            if not (place.is_private or place.read_only):
                await self._runner.run(parse(f"{verb} {argument}"))
        return Result()

    async def _define(self, statement: Statement, subject: Subject) -> Result:
        session = self._session
        refuse_name_of_kv(statement)
        target = definitions.target_of(statement, subject, self._databases)
        if target is None:
            await self._judge(statement, subject, MAIN)
            return Result()
        if not subject.name.database and target not in (TEMP, MAIN):
            await self._pass_main()
        self._check_can_write(target)
        if self._databases.places[target].is_private:
            _refuse_pinning(statement)
        query, is_judged = definitions.query_of(statement, subject), target != MAIN
        if query:
            await self._runner.check(await self._enter_for(parse(statement.text[query[0].start :])))
            is_judged |= session.scope != Scope(self._places, MAIN)
            # That vouches for the query's tables alone.
            session.verified = False
        self._enter(target)
        await session.hold_schema(exclusive=True)
        before = roaming = session.private.contents.roaming
        is_roaming = target == TEMP and definitions.is_roaming(statement, subject, self._databases)
        if is_roaming and (statement.verb, subject.kind) == ("DROP", "trigger"):
            self._store_roaming(_without_trigger(before, subject.name.token.name))
            return Result()
        if (is_judged or before) and (is_roaming or not definitions.is_extension(statement)):
            roaming, table_sql = await self._judge(statement, subject, target)
            if query:
                return await self._create_as(statement, subject, target, table_sql)
        if is_roaming:
            check_definition(statement, session.rules.redefined)
            definitions.refuse_unseen_writes(subject, self._databases)
        else:
            await self._runner.run(definitions.at_home(statement, subject, target))
        if roaming != before:
            await session.read_private(exclusive=True)
            self._store_roaming(roaming)
        return Result()

    async def _judge(
        self, statement: Statement, subject: Subject, target: str
    ) -> definitions.Verdict:
        settings = self._session.settings
        return await self._workers.start(
            partial(definitions.judge, statement, subject, target, self._databases, settings)
        )

    def _store_roaming(self, roaming: tuple[Definition, ...]) -> None:
        self._session.store_private(
            structs.replace(self._session.private.contents, roaming=roaming)
        )

    async def _create_as(
        self, statement: Statement, subject: Subject, target: str, table_sql: str
    ) -> Result:
        """Run a CREATE TABLE ... AS whose query has been checked."""
        name, databases = subject.name.token, self._databases
        if not table_sql or databases.has(target, name.name):
            return Result()
        await self._runner.run(replace(parse(table_sql), options=statement.options))
        # The query may read a table of the same name, which the new one must not hide yet.
        self._places = tuple(
            place._replace(hidden=name.name) if folded(place.alias) == target else place
            for place in self._places
        )
        self._enter(MAIN)
        query = statement.text[definitions.query_of(statement, subject)[0].start :]
        insert = parse(f"INSERT INTO {quoted(target)}.{name.text} {query}")
        await self._runner.plain().run(await self._enter_for(insert))
        return Result()


@contextmanager
def _undone_on_failure(txn: Transaction) -> Iterator[None]:
    """Undo a change of several steps if one fails, since it may be run again on a newer schema."""
    txn.open_savepoint(_SAVEPOINT)
    try:
        yield
    except Exception:
        txn.roll_back_to(_SAVEPOINT)
        raise
    finally:
        txn.savepoints.release(_SAVEPOINT)


def _without_trigger(roaming: tuple[Definition, ...], name: str) -> tuple[Definition, ...]:
    return tuple(d for d in roaming if (d.type, folded(d.name)) != ("trigger", name))


def _refuse_pinning(statement: Statement) -> None:
    """Refuse to pin a private table, since a change of members would not carry it along."""
    if not statement.options.keys().isdisjoint(("replicas", "nodes")):
        raise Unsupported("A temporary table can have a shard_key, and neither replicas nor nodes.")
