"""Says what newly loaded tables' foreign keys will do, and which of their rows are orphans."""

from collections.abc import Iterator, Mapping

import apsw

from quorlite.cli.common.terminal import quoted
from quorlite.cli.transfer.tables import Ask
from quorlite.protocol.errors import SqlError, TooLarge
from quorlite.query.parse.tokens import folded
from quorlite.query.schema.foreign_keys import actions_in_words, declared_in
from quorlite.query.schema.orphans import orphans_in_words, orphans_query


def foreign_key_notices(ask: Ask, tables: Mapping[str, str], enforced: bool) -> Iterator[str]:
    """Yield a sentence for each table's orphans, each unusable foreign key, and each cascade.

    `tables` has the CREATE TABLE of each table, and `ask` reads the database that holds them.
    """
    known = {folded(name) for [name] in ask("SELECT name FROM sqlite_master", [])}
    for name, sql in tables.items():
        if not (keys := declared_in(folded(name), sql)):
            continue
        unusable = f"Writes to {quoted(name)} will fail while foreign keys are enforced"
        for parent in sorted({key.parent for key in keys} - known):
            yield f"{unusable}, until there is a table {quoted(parent)}."
        try:
            orphans = orphans_in_words(ask(orphans_query(name), []))
        except (apsw.SQLError, SqlError) as error:
            yield f"{unusable} ({error})."
        except TooLarge as error:
            yield f"The table {quoted(name)} is too large to check for orphans ({error.limit})."
        else:
            yield from (f"Kept as they are: {each}." for each in orphans)
    when = "now run" if enforced else "run once foreign keys are on"
    yield from (f"This will {when}: {action}." for action in actions_in_words(tables))
