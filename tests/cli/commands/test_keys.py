import json
import os
import pty
import socket

import pytest


@pytest.mark.parametrize(
    "arguments, stored",
    [
        (["[9007199254740993,4.0,1e999]"], "[9007199254740993,4.0,1e999]"),
        (["-5"], "-5"),
        (["null"], "null"),
        (["hello [bold]é"], '"hello [bold]é"'),
        (["0042", "--string"], '"0042"'),
    ],
)
def test_get_prints_what_put_stored(cli, db, prefix, arguments, stored):
    version = cli.succeeds("put", prefix, *arguments)
    assert db.get_item(prefix).version == int(version)
    assert cli.succeeds("get", prefix) == stored + "\n"


@pytest.mark.parametrize("text", ["{a: 1}", "0042", "True", "'a'", "", '{"a":1,"a":2}'])
def test_put_refuses_mistyped_json(cli, text):
    assert "--string" in cli.fails("put", "key", text)


def test_put_does_not_store_a_mistyped_option(cli):
    assert "--strnig" in cli.fails("put", "key", "--strnig", status=2)


def test_put_reads_json_from_standard_input(cli, db, prefix):
    cli.succeeds("put", prefix, "-", stdin='{\n "a": 1.0\n}\n')
    assert "not valid JSON" in cli.fails("put", prefix, "-", stdin="hello\n")
    version = db.get_item(prefix).version
    line = f'{{"key":"{prefix}","value":{{"a":1.0}},"version":{version}}}\n'
    assert cli.succeeds("get", prefix, "--with-version") == line


@pytest.mark.long
def test_if_version_guards_put_and_delete(cli, db, prefix):
    version = db.put(prefix, 1)
    assert prefix in cli.fails("put", prefix, "2", "--if-version", 0)
    assert prefix in cli.fails("delete", prefix, "--if-version", version + 1)
    assert cli.succeeds("delete", prefix, "--if-version", version).startswith("Deleted")
    assert cli.succeeds("delete", prefix).startswith("There was no key")
    assert cli.fails("get", prefix) == f'Error: There is no key "{prefix}".'


@pytest.mark.long
def test_scan_writes_json_lines_within_its_bounds(cli, db, prefix):
    db.atomic({"op": "put", "key": prefix + name, "value": name} for name in "abcde")

    def values(*arguments):
        lines = cli.succeeds("scan", *arguments).splitlines()
        return "".join(json.loads(line)["value"] for line in lines)

    assert values(prefix) == "abcde"
    assert values("--start", prefix + "b", "--end", prefix + "d") == "bc"
    assert values("--prefix", prefix, "--reverse", "--limit", 2) == "ed"
    assert "once" in cli.fails("scan", "a", "--prefix", "b", status=2)


def test_keys_and_values_cannot_drive_the_terminal(cli, db, prefix):
    db.put(prefix + "\x1b[2J[red]\n", "\x9b2J\x7f")
    screen, terminal = pty.openpty()
    assert cli.spawn("scan", prefix, stdout=terminal).wait() == 0
    shown = os.read(screen, 4096).decode()
    os.close(screen)
    os.close(terminal)
    assert r"\u001b[2J[red]\n" in shown
    assert r'"\u009b2J\u007f"' in shown


def test_a_closed_pipe_is_one_sentence(cli, db, prefix):
    db.put(prefix, 1)
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    process = cli.spawn("scan", prefix, stdout=writing_end)
    os.close(writing_end)
    assert "pipe was closed" in cli.failure_of(process)


def test_an_unreachable_cluster_is_one_sentence(cli):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        assert f"No Quorlite node answered: {url}" in cli.fails("get", "key", "--url", url)


def test_starting_the_command_loads_no_heavy_library(cli):
    cli.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    _, report = cli.spawn("get", "--help").communicate()
    loaded = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert loaded & {"click", "aiohttp", "pydantic", "rich"} == {"click"}
