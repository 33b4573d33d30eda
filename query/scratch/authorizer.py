"""Lists what users' SQL may not do. SQLite's authorizer enforces it on every scratch database."""

import apsw

from quorlite.query.parse.tokens import folded, word_set
from quorlite.query.schema.inert_columns import LOADING
from quorlite.query.schema.model import REFUSE

# A scratch database answers these itself. Any other would describe or change the wrong database.
READING_PRAGMAS = word_set("""
    collation_list foreign_key_check foreign_key_list function_list index_info index_list
    index_xinfo pragma_list table_info table_list table_xinfo
""")
_REFUSED_FUNCTIONS = ("load_extension", "fts3_tokenizer", LOADING, REFUSE)
# SQLite offers these tables by itself, and they would describe the scratch database.
_REFUSED_TABLES = ("dbstat", "sqlite_stmt", "sqlite_dbpage", "bytecode", "tables_used")
_REFUSED_ACTIONS = {
    apsw.SQLITE_ATTACH: "ATTACH",
    apsw.SQLITE_CREATE_TEMP_INDEX: "A temporary index",
    apsw.SQLITE_CREATE_TEMP_TABLE: "A temporary table",
    apsw.SQLITE_CREATE_TEMP_TRIGGER: "A temporary trigger",
    apsw.SQLITE_CREATE_TEMP_VIEW: "A temporary view",
    apsw.SQLITE_CREATE_VTABLE: "A virtual table",
}


def refusal(action: int, first: str, second: str, database: str) -> str | None:
    """Return the name of the refused feature that an action uses, or None if it is allowed."""
    if action == apsw.SQLITE_PRAGMA:
        return None if folded(first) in READING_PRAGMAS else f"PRAGMA {folded(first)}"
    if action == apsw.SQLITE_FUNCTION and second in _REFUSED_FUNCTIONS:
        return f"The function {second}()"
    if action in (apsw.SQLITE_CREATE_TABLE, apsw.SQLITE_CREATE_VIEW) and database == "temp":
        return "A temporary table or view"
    return _REFUSED_ACTIONS.get(action)


def refused_table(name: str) -> bool:
    """Say whether SQL may not read this table, which is not one of the user's."""
    return name in _REFUSED_TABLES
