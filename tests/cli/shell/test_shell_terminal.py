"""The shell in a pseudo-terminal, judged by what a terminal would show."""

import sys
import uuid

import pexpect
import pyte
import pytest

FOREVER = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n;"
UP, CTRL_C, CTRL_D = "\x1b[A", "\x03", "\x04"


class Terminal:
    def __init__(self, environment):
        self.screen = pyte.Screen(120, 80)
        self._stream = pyte.ByteStream(self.screen)
        self.process = pexpect.spawn(
            sys.executable, ["-m", "quorlite.cli", "shell"], env=environment, dimensions=(80, 120)
        )
        self.process.delaybeforesend = None
        self.screen.write_process_input = self.process.send
        self.wait_for("quorlite>")

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    def wait_until(self, condition):
        while not condition():
            try:
                self._stream.feed(self.process.read_nonblocking(65536, timeout=30))
            except (pexpect.TIMEOUT, pexpect.EOF):
                pytest.fail(f"The screen stayed at:\n{self.text}")

    def wait_for(self, ending):
        self.wait_until(lambda: self.text.endswith(ending))

    def type(self, keys, ending):
        before = self.text
        self.process.send(keys)
        self.wait_until(lambda: self.text != before and self.text.endswith(ending))

    def leave(self, keys):
        self.process.send(keys)
        self.process.expect(pexpect.EOF)
        return self.process.wait()


@pytest.fixture
def open_terminal(cli, db, tmp_path):
    opened = []

    def open_terminal():
        opened.append(Terminal(cli.environment | {"HOME": str(tmp_path), "TERM": "xterm"}))
        return opened[-1]

    yield open_terminal
    for terminal in opened:
        terminal.process.close(force=True)


@pytest.fixture
def table(db):
    name = f"pets_{uuid.uuid4().hex[:8]}"
    db.sql(f'CREATE TABLE {name} (id INTEGER PRIMARY KEY, nickname TEXT, "born in" INT)')
    yield name
    db.sql(f"DROP TABLE {name}")


@pytest.mark.long
def test_editing_completion_and_history(open_terminal, db, table, tmp_path):
    db.sql(f"INSERT INTO {table} VALUES (1, ?, 2020)", ["Rex\x1b]0;owned\x07"])
    terminal = open_terminal()
    terminal.type(f"SELECT nickname FROM {table[:-2]}\t", table)
    terminal.type(" p\r", "...>")
    terminal.type("WHERE p.bo\t", '"born in"')
    terminal.wait_until(lambda: terminal.screen.buffer[1][len("quorlite> ")].fg == "blue")
    terminal.type(" = 2020;\r", "Rex\\u001b]0;owned\\u0007\n(1 row)\nquorlite>")
    terminal.type(".mode csv\r", "csv\nquorlite>")
    terminal.type(f"SELECT nickname FROM {table};\r", "\\u0007\n(1 row)\nquorlite>")
    assert terminal.screen.title == ""
    terminal.type("SELECT 1, nope;\r", "nope.\n  SELECT 1, nope;\n            ^\nquorlite>")
    assert terminal.leave(CTRL_D) == 0

    open_terminal().type(UP, "quorlite> SELECT 1, nope;")
    assert (tmp_path / ".quorlite_history").stat().st_mode & 0o077 == 0


@pytest.mark.long
def test_transactions_and_ctrl_c(open_terminal, db, table):
    terminal = open_terminal()
    insert = f"INSERT INTO {table} (id) VALUES "
    terminal.type("BEGIN;\r", "quorlite*>")
    terminal.type(f"{insert}(1);\r", "Changed 1 row.\nquorlite*>")
    terminal.type(f"{insert}(1);\r", f"{table}.id.\nquorlite*>")
    terminal.type("DROP TABLE", "DROP TABLE")
    terminal.type(CTRL_C, "\nquorlite*>")
    terminal.type("COMMIT;\r", "quorlite>")

    for opening, prompt in [("", "quorlite>"), (f"BEGIN; {insert}(2);", "quorlite!>")]:
        # The first result shows that the editor has let go of the terminal.
        terminal.type(f"{opening} SELECT 'go'; {FOREVER}\r", "go\n(1 row)")
        with pytest.raises(pexpect.TIMEOUT):
            terminal.process.read_nonblocking(timeout=0.5)
        terminal.type(CTRL_C, prompt)
    assert terminal.text.count("The statement was cancelled") == 2

    terminal.type(f"{insert}(3);\r", "Type ROLLBACK; to go on.\nquorlite!>")
    terminal.type("ROLLBACK;\r", "quorlite>")
    terminal.type(f"BEGIN; {insert}(4);\r", "quorlite*>")
    assert terminal.leave(".quit\r") == 0
    assert b"rolled back" in terminal.process.before
    assert db.sql(f"SELECT id FROM {table} FOR UPDATE").rows == [[1]]


@pytest.mark.long
def test_a_long_statement_shows_its_progress_until_it_is_cancelled(open_terminal, cli, db, table):
    terminal = open_terminal()
    db.sql(f"INSERT INTO {table} (id) VALUES (1), (2)")
    with db.transaction() as txn:
        # The build has to lock these before it may call them duplicates.
        txn.sql(f"SELECT id FROM {table} WHERE id = 1 FOR UPDATE")
        terminal.type(f"CREATE UNIQUE INDEX {table}_none ON {table} (id * 0);\r", "\nchecking")
        assert "waiting: checking" in cli.succeeds("activity")
        terminal.type(CTRL_C, "quorlite>")
    assert "The statement was cancelled" in terminal.text
    assert "checking" not in terminal.text
