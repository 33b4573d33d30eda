"""Puts `QuorliteDatabase` in the place of `SqliteDatabase`, before peewee's tests import that."""

import sys
from types import ModuleType
from typing import Any

import peewee
from clusters import CLUSTERS
from playhouse import db_url

from quorlite.peewee import QuorliteDatabase

pytest_plugins = ["clusters"]


class SqliteDatabase(QuorliteDatabase):
    """Keeps the file's name, which tests look at, and connects to the cluster in its place."""

    def _connect(self) -> Any:
        name = self.database
        self.database = url = CLUSTERS.url_of(name)
        try:
            return CLUSTERS.note(url, super()._connect())
        finally:
            self.database = name


# peewee's own code must go on seeing the original, so later imports get a copy of the module.
sys.modules["peewee"] = copy = ModuleType("peewee")
vars(copy).update(vars(peewee), SqliteDatabase=SqliteDatabase)
db_url.register_database(SqliteDatabase, "sqlite")
