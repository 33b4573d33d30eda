"""Runs the tests in suites/javascript on a local libSQL file and on Quorlite, and compares them.

It needs Node.js 20.11 or later, and installs the packages that the lock file there names.
"""

import argparse
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from verdict import FAILED, judge, junit_outcomes

import quorlite
from quorlite.protocol.credentials import TOKEN_VARIABLE

FOLDER = Path(__file__).resolve().parent / "javascript"
URL_VARIABLE = "SUITE_CLUSTER_URL"
# It starts drizzle-kit a dozen times.
SLOW_FILE = "drizzle-kit.test.js"


def install() -> None:
    if not (shutil.which("node") and shutil.which("npm")):
        raise SystemExit("This suite needs Node.js and npm.")
    installed = FOLDER / "node_modules" / ".package-lock.json"
    locked = FOLDER / "package-lock.json"
    if not installed.exists() or installed.stat().st_mtime < locked.stat().st_mtime:
        command = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run(command, cwd=FOLDER, check=True)


def run_tests(files: list[str], environment: Mapping[str, str]) -> dict[str, str]:
    """Run test files one at a time, print their output if any fails, and give the outcomes."""
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch) / "report.xml"
        command = ["node", "--test", "--test-concurrency=1"]
        command += ["--test-reporter=spec", "--test-reporter-destination=stdout"]
        command += ["--test-reporter=junit", f"--test-reporter-destination={report}"]
        ran = subprocess.run(
            [*command, *files], cwd=FOLDER, env=environment, capture_output=True, text=True
        )
        if ran.returncode:
            print(ran.stdout, ran.stderr)
        return junit_outcomes(report)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="Use one node, and no drizzle-kit.")
    quick = parser.parse_args().quick
    install()
    files = [path.name for path in sorted(FOLDER.glob("*.test.js"))]
    if quick:
        files.remove(SLOW_FILE)
    # The tests drop every table, so they must never find a cluster of the user's.
    os.environ.pop(URL_VARIABLE, None)
    os.environ[TOKEN_VARIABLE] = secrets.token_hex(16)
    on_file = run_tests(files, os.environ)
    with quorlite.local_cluster(1 if quick else 3) as cluster:
        on_cluster = run_tests(files, {**os.environ, URL_VARIABLE: cluster.urls["n1"]})
    alike = judge("@libsql/client and Drizzle", on_file, on_cluster, reasons={})
    # The tests are this project's own, and some run only on a server, so none may fail anywhere.
    return 0 if alike and FAILED not in (*on_file.values(), *on_cluster.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
