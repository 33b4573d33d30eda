"""Points every `sqlite3.connect` of sqlite-utils and of its tests at Quorlite."""

import sqlite3
from typing import Any

import hypothesis
from clusters import CLUSTERS

from quorlite import dbapi

pytest_plugins = ["clusters"]


def connect(name: Any, uri: bool = False, **options: Any) -> dbapi.Connection:
    url = CLUSTERS.url_of(name)
    return CLUSTERS.note(url, dbapi.connect(url, **options))


sqlite3.connect = connect
# An example may have to start a cluster, which takes longer than Hypothesis allows.
hypothesis.settings.register_profile("clusters", deadline=None)
hypothesis.settings.load_profile("clusters")
