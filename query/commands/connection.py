"""Carries a connection's settings and counters from each statement of a transaction to the next."""

from typing import Any

from msgspec.structs import replace

from quorlite.coordinator.base_transaction import BaseTransaction
from quorlite.protocol.answers.data import SettingValue
from quorlite.protocol.connection import Counters
from quorlite.protocol.errors import query_only_failure
from quorlite.protocol.items import Values
from quorlite.protocol.operations import Settings, SqlStatement
from quorlite.query.execute.session import DEFAULT_SETTINGS, StatementSession
from quorlite.query.parse.attachments import file_name_in
from quorlite.query.parse.statement import WRITES, Statement
from quorlite.query.scratch.results import WriteCounts


def busy_seconds(settings: Settings | None) -> float | None:
    return None if not settings or settings.busy_timeout is None else settings.busy_timeout / 1000


def begin_statement(txn: BaseTransaction, request: SqlStatement, statement: Statement) -> Settings:
    """Return the settings that a statement runs under, or refuse it if they forbid it."""
    connection, settings = txn.connection, request.settings or DEFAULT_SETTINGS
    if connection.pragmas:
        settings = settings.model_copy(update=connection.pragmas)
    if settings.query_only and (statement.writes or statement.verb == "VACUUM"):
        raise query_only_failure()
    seconds = busy_seconds(settings)
    if request.counters or seconds != connection.busy_seconds:
        counters = Counters(**vars(request.counters)) if request.counters else connection.counters
        txn.connection = replace(connection, counters=counters, busy_seconds=seconds)
    return settings


def change_setting(session: StatementSession, name: str, value: SettingValue) -> None:
    """Give a setting this value for the rest of the transaction."""
    txn, changed = session.txn, session.settings.model_copy(update={name: value})
    was_off = name == "foreign_keys" and session.settings.foreign_keys is False
    txn.connection = replace(
        txn.connection,
        pragmas={**txn.connection.pragmas, name: value},
        busy_seconds=busy_seconds(changed),
        had_foreign_keys_off=txn.connection.had_foreign_keys_off or was_off,
    )


def database_rows(settings: Settings) -> list[Values]:
    """Return the rows of PRAGMA database_list, in which a database's name stands for its file."""
    rows: list[Values] = [(0, "main", settings.database or "")]
    rows += [(1, "temp", "")] * bool(settings.lease)
    for number, (alias, text) in enumerate(settings.attached.items(), 2):
        file = file_name_in(text)
        rows.append((number, alias, "" if file.is_private else file.name))
    return rows


def count_write(session: StatementSession, statement: Statement) -> WriteCounts | None:
    """Add a write to the connection's counters. As in SQLite, CREATE TABLE AS does not count."""
    if not (counts := session.counts) or statement.verb not in WRITES:
        return None
    earlier_id, _, total = session.last_write or (0, 0, 0)
    last_id = earlier_id if counts.last_insert_id is None else counts.last_insert_id
    counters = Counters(last_id, counts.changes, min(total + counts.total_changes, 2**62 - 1))
    session.txn.connection = replace(session.txn.connection, counters=counters)
    return counts


def count_kept(session: StatementSession, statement: Statement) -> dict[str, Any]:
    """Count a write that failed and kept some of its changes, and describe those for its error."""
    kept = (count_write(session, statement) or WriteCounts(None, 0, 0))._asdict()
    if session.tracker and (overwritten := session.tracker.overwritten()):
        kept["overwritten"] = overwritten
    return kept
