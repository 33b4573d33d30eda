"""Dumps a SQLite file in the two common ways."""

import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest


def iterdump(name):
    with closing(sqlite3.connect(name)) as file:
        return "\n".join(file.iterdump())


def program(name, command=".dump"):
    if not shutil.which("sqlite3"):
        pytest.skip("The sqlite3 program is not installed.")
    return subprocess.run(["sqlite3", name, command], capture_output=True, check=True).stdout
