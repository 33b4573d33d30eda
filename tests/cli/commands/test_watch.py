import json
import signal

import pytest


@pytest.mark.long
def test_commits_are_printed_as_they_come_until_ctrl_c(cli, db, prefix):
    watching = cli.spawn("watch", prefix)
    start = watching.stderr.readline().removesuffix(".\n").split()[-1]
    version = int(cli.succeeds("put", prefix + "k", "1.10", "--ttl", "0.05"))
    changes = f'[{{"key":"{prefix}k","value":1.10}}]'
    assert watching.stdout.readline() == f'{{"version":{version},"changes":{changes}}}\n'
    expiry = json.loads(watching.stdout.readline())
    assert expiry["changes"] == [{"key": prefix + "k", "deleted": True}]
    watching.send_signal(signal.SIGINT)
    assert watching.wait() == 130
    assert cli.succeeds("scan", prefix, "--as-of", start) == ""
    assert cli.succeeds("get", prefix + "k", "--as-of", version) == "1.10\n"


def test_a_table_after_a_version(cli, db):
    after = db.sql("CREATE TABLE watched (name BLOB PRIMARY KEY)").version
    version = db.sql("INSERT INTO watched VALUES (x'00')").version
    output, _ = cli.spawn(
        "watch", "--table", "watched", "--after", after, "--limit", 1
    ).communicate()
    row = {"name": {"$base64": "AA=="}}
    assert json.loads(output) == {"version": version, "changes": [{"key": row, "value": row}]}
    db.sql("DROP TABLE watched")
