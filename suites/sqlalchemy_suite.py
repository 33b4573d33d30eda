"""Runs SQLAlchemy's dialect compliance suite, and Alembic's tests of a database, beside SQLite."""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sources import CACHE, source_of
from verdict import judge, junit_outcomes

import quorlite
from quorlite.cli.transfer.backup_calls import BackupCalls


class Part(NamedTuple):
    """Describes one run of a project's tests."""

    package: str
    arguments: Sequence[str]
    sqlite_url: str
    scheme: str
    quick_arguments: Sequence[str]
    reasons: Mapping[str, str]


COMPLIANCE = ["test/dialect/test_suite.py"]
# Their foreign key names a column that is not unique, so they need enforcement off, as SQLite's is.
UNENFORCED = "UnicodeSchemaTest"
PARTS = {
    "blocking": Part(
        "sqlalchemy",
        COMPLIANCE,
        "sqlite://",
        "quorlite",
        [*COMPLIANCE, "-k", "Isolation or InsertBehavior or RowCount or ReturningTest"],
        {},
    ),
    "asyncio": Part(
        "sqlalchemy",
        COMPLIANCE,
        "sqlite+aiosqlite://",
        "quorlite+async",
        [*COMPLIANCE, "-k", "AutocommitIsolation or ExceptionTest or RowFetch"],
        {},
    ),
    "alembic": Part(
        "alembic",
        ["tests", "-m", "backend"],
        "sqlite://",
        "quorlite",
        ["tests/test_batch.py", "-k", "BatchRoundTripTest and (fk or index or pk)"],
        {
            "*.AutogenInspectorCacheTest.*": "They count queries, and placement takes one a table.",
            "*_sqlite_refinteg": "They expect a parent's rebuild to fail, and here it succeeds.",
        },
    ),
}
# The runner puts the database's driver and version in a class's name.
_DATABASE_IN_NAME = re.compile(r"_sqlite\+\w+")


def run(part: Part, url: str, report: Path, arguments: Sequence[str]) -> dict[str, str]:
    """Run a part's tests on one database, and return their outcomes. The output goes to a log."""
    report.unlink(missing_ok=True)
    source = source_of(part.package)
    environment = os.environ | {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": os.pathsep.join([str(source), str(Path(__file__).resolve().parent)]),
    }
    # With -s, the tests use the installed SQLAlchemy.
    command = [sys.executable, "-s", "-m", "pytest", *arguments, "--dburi", url]
    command += ["-p", "no:cacheprovider", "--maxfail=0", f"--junit-xml={report}"]
    with report.with_suffix(".log").open("w") as log:
        finished = subprocess.run(command, cwd=source, env=environment, stdout=log, stderr=log)
    if finished.returncode not in (0, 1) or not report.exists():
        raise SystemExit(f"The tests did not run to their end. See {log.name}.")
    return {_DATABASE_IN_NAME.sub("", name): how for name, how in junit_outcomes(report).items()}


def compare(name: str, quick: bool, nodes: int) -> bool:
    """Run a part on both databases, and say whether every difference is explained."""
    part = PARTS[name]
    selection = part.quick_arguments if quick else part.arguments
    expected = run(part, part.sqlite_url, CACHE / f"{name}-sqlite.xml", selection)
    report = CACHE / f"{name}-quorlite.xml"
    with quorlite.local_cluster(nodes=nodes) as cluster:
        url = cluster.urls["n1"].replace("http", part.scheme)
        arguments = [*selection, "-p", "sqlalchemy_plugin"]
        found = run(part, url, report, arguments)
        if any(UNENFORCED in test for test in found):
            with quorlite.connect(cluster.url) as db:
                BackupCalls(db).set_foreign_keys(False)
            again = report.with_stem(f"{name}-unenforced")
            found |= run(part, url, again, [*arguments, "-k", UNENFORCED])
    title = f"{source_of(part.package).name}, {name}"
    return judge(title, expected, found, part.reasons)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=PARTS, help="Run this part alone.")
    parser.add_argument("--quick", action="store_true", help="Run a few tests of each part.")
    parser.add_argument("--nodes", type=int, default=1, help="The size of the cluster.")
    options = parser.parse_args()
    verdicts = [compare(name, options.quick, options.nodes) for name in options.part or PARTS]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
