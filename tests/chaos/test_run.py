"""`quorlite chaos run`, briefly, on real processes."""

import re
import sqlite3
import subprocess
import sys

import pytest

from quorlite.chaos.check import history
from quorlite.chaos.real import faulty_node, report
from quorlite.chaos.real.run import RunRecord, RunSettings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def chaos(*arguments):
    command = [sys.executable, "-m", "quorlite.cli", "chaos", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.long
def test_a_run_leaves_a_history_and_a_page_that_loads_nothing(tmp_path):
    ended = chaos("run", "--seconds", 3, "--seed", 1, "--out", tmp_path)
    assert (ended.returncode, ended.stderr) == (0, ""), ended.stdout
    left = sorted(path.name for path in tmp_path.iterdir())
    assert left == ["history.jsonl", "n1.log", "n2.log", "n3.log", "report.html"]
    page = (tmp_path / "report.html").read_text()
    assert ("No violation" in page, 'class="fault"' in page, "<polyline" in page) == (True,) * 3
    assert not re.search(r"src=|href=|url\(|<script", page)
    assert chaos("check", tmp_path / "history.jsonl").returncode == 0

    saved = history.load(tmp_path / "history.jsonl")
    for txn in saved:
        txn.began, txn.ended = -txn.ended, -txn.began
    history.save(saved, tmp_path / "backwards.jsonl")
    backwards = chaos("check", tmp_path / "backwards.jsonl")
    assert backwards.returncode == 1
    assert re.search("comes before|before it was written", backwards.stdout)


def test_a_violations_text_stays_text():
    assert "<b>" not in report.page(RunRecord(RunSettings(1, 3, 0), [], [], "<b>key</b>"))


@pytest.mark.long
def test_a_power_loss_cuts_the_log_where_it_was_last_synced(tmp_path):
    directory = tmp_path / "n1"
    directory.mkdir()
    killed = """
import os, sqlite3, sys
from pathlib import Path
from quorlite.chaos.real import faulty_node
directory = Path(sys.argv[1])
connection = sqlite3.connect(directory / "quorlite.db", isolation_level=None)
connection.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t AS SELECT 'synced'")
index = os.read(os.open(directory / "quorlite.db-shm", os.O_RDONLY), 200)
faulty_node.Controls.of(directory).synced = faulty_node._position(index)
connection.execute("INSERT INTO t VALUES ('only written')")
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", killed, directory], check=True)
    faulty_node.lose_unsynced(directory)
    connection = sqlite3.connect(directory / "quorlite.db")
    assert connection.execute("SELECT * FROM t").fetchall() == [("synced",)]
    connection.close()
