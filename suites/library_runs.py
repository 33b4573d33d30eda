"""Runs a library's tests on SQLite, and with a plugin that sends its databases to Quorlite."""

import glob
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree

from sources import CACHE
from verdict import judge, junit_outcomes

SUITES = Path(__file__).resolve().parent
# Such a test fails with an error that names what Quorlite lacks, so the error is its reason.
REFUSALS = {
    "CREATE VIRTUAL TABLE is not supported": "There are no virtual tables, such as FTS5.",
    "a node cannot open your files": "They attach a file, and ATTACH makes no database.",
    "which this program has defined": "The nodes cannot call a program's own function.",
    "set_authorizer() is not supported": "The nodes cannot call an authorizer.",
}


def compare(
    title: str,
    folder: Path,
    arguments: Sequence[str],
    plugin: str,
    reasons: Mapping[str, str],
    path: Sequence[Path] = (),
) -> bool:
    """Run pytest twice in a folder, and say whether every difference is explained."""
    CACHE.mkdir(parents=True, exist_ok=True)
    reports = [CACHE / f"{title}-{database}.xml" for database in ("sqlite", "quorlite")]
    expected = _run(folder, arguments, path, reports[0])
    found = _run(folder, [*arguments, "-p", plugin], path, reports[1])
    refused, opened = {}, 0
    for case in ElementTree.parse(reports[1]).iter("testcase"):
        opened += case.find("properties/property[@name='opened']") is not None
        errors = "".join(each.get("message", "") for each in case)
        for reason in (reason for text, reason in REFUSALS.items() if text in errors):
            name = f"{case.get('classname')}.{case.get('name')}"
            refused[glob.escape(name)] = reason
    is_explained = judge(title, expected, found, {**refused, **reasons})
    print(f"  {opened:6} of the tests opened a database on Quorlite.")
    return is_explained and opened > 0


def _run(
    folder: Path, arguments: Sequence[str], path: Sequence[Path], report: Path
) -> dict[str, str]:
    report.unlink(missing_ok=True)
    environment = os.environ | {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": os.pathsep.join(map(str, [*path, SUITES])),
    }
    # An empty configuration keeps this repository's own from being found.
    command = [sys.executable, "-m", "pytest", "-c", os.devnull, "--rootdir=.", "--confcutdir=."]
    command += ["-p", "no:cacheprovider", "--tb=short", f"--junit-xml={report}", *arguments]
    with report.with_suffix(".log").open("w") as log:
        finished = subprocess.run(command, cwd=folder, env=environment, stdout=log, stderr=log)
    if finished.returncode not in (0, 1) or not report.exists():
        raise SystemExit(f"The tests did not run to their end. See {log.name}.")
    return junit_outcomes(report)
