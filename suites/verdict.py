"""Compares a suite's run on Quorlite with its run on SQLite, test by test."""

from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from xml.etree import ElementTree

PASSED, FAILED, SKIPPED, ABSENT = "passed", "failed", "skipped", "absent"


def junit_outcomes(report: Path) -> dict[str, str]:
    """Read each test's outcome from a JUnit report. A test with any failure has failed."""
    outcomes: dict[str, str] = {}
    for case in ElementTree.parse(report).iter("testcase"):
        name, tags = f"{case.get('classname')}.{case.get('name')}", {child.tag for child in case}
        if tags & {"failure", "error"}:
            outcomes[name] = FAILED
        else:
            outcomes.setdefault(name, SKIPPED if "skipped" in tags else PASSED)
    return outcomes


def judge(
    title: str, sqlite: Mapping[str, str], quorlite: Mapping[str, str], reasons: Mapping[str, str]
) -> bool:
    """Print both runs' counts, and say whether each test that only SQLite passes has a reason.

    `reasons` maps a pattern of test names to why those differ.
    """
    print(title)
    for database, outcomes in (("SQLite", sqlite), ("Quorlite", quorlite)):
        counts = Counter(outcomes.values())
        print(
            f"  {database:9}", *(f"{counts[kind]:6} {kind}" for kind in (PASSED, FAILED, SKIPPED))
        )
    explained: Counter[str] = Counter()
    unexplained = []
    for name, outcome in sqlite.items():
        if outcome == PASSED and quorlite.get(name) != PASSED:
            if reason := next((reasons[key] for key in reasons if fnmatchcase(name, key)), None):
                explained[reason] += 1
            else:
                unexplained.append(name)
    for reason, count in explained.most_common():
        print(f"  {count:6} differ: {reason}")
    for name in unexplained:
        print(f"  UNEXPLAINED: {name} is {quorlite.get(name, ABSENT)}")
    return PASSED in quorlite.values() and not unexplained
