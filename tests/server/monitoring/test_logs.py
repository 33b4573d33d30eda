import json
import os
import pty
import subprocess
import sys

FORGERY = 'x\n2030-01-01T00:00:00.000Z error n2 forged\r\x1b[2J\x85\u2028\u202e"é'
PROGRAM = f"""
import logging
from quorlite.server.monitoring.logs import start_logging
start_logging("n1")
logging.getLogger("quorlite").warning("saw %s", {FORGERY!a}, extra={{"sql": {FORGERY!a}, "n": 2}})
raise ValueError({FORGERY!a})
"""


def log_of(log_format, stderr=subprocess.PIPE):
    environment = os.environ | {"QUORLITE_LOG_FORMAT": log_format, "PYTHONUTF8": "1"}
    command = [sys.executable, "-c", PROGRAM]
    return subprocess.run(command, env=environment, stderr=stderr, encoding="utf-8").stderr


def test_a_file_or_a_pipe_gets_json_lines_even_of_a_crash():
    warning, crash = map(json.loads, log_of("").splitlines())
    assert warning.pop("time").endswith("Z")
    fields = {"sql": FORGERY, "n": 2}
    assert warning == {"level": "warning", "node": "n1", "message": f"saw {FORGERY}", **fields}
    assert crash["level"] == "critical"
    assert crash["traceback"].startswith("Traceback")


def test_users_text_cannot_forge_a_line_of_text():
    lines = log_of("text").splitlines()
    assert all(line.isprintable() for line in lines)
    warning, crash = [line for line in lines if not line.startswith("  | ")]
    assert " warning n1 saw x\\n2030" in warning
    assert warning.endswith('é" n=2')
    assert " critical n1 " in crash


def test_a_terminal_gets_text():
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        log_of("", stderr)
        assert b"Z warning n1 saw" in shown.read(100)


def test_an_unknown_format_is_refused():
    assert "QUORLITE_LOG_FORMAT is 'yaml'; set it to json or text." in log_of("yaml")
