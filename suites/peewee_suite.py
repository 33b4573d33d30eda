"""Runs peewee's own tests on SQLite and on Quorlite, and compares their outcomes.

Its archive on PyPI has no tests. Give this a checkout of peewee, or Debian's source package.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from library_runs import compare

# The others are for other databases and drivers, or need peewee's C extension to be built.
MODULES = [
    "dataset",
    "db_tests",
    "expressions",
    "extra_fields",
    "fields",
    "hybrid",
    "keys",
    "kv",
    "manytomany",
    "migrations",
    "model_save",
    "model_sql",
    "models",
    "pool",
    "prefetch_tests",
    "pwiz_integration",
    "queries",
    "reflection",
    "regressions",
    "results",
    "returning",
    "schema",
    "shortcuts",
    "signals",
    "sqlite_changelog",
    "test_utils",
    "transactions",
]
QUICK = ["keys", "migrations", "returning", "transactions"]
REASONS = {
    "*.TestDatabase.test_pragmas": "A PRAGMA that tunes a file changes nothing.",
    "*.test_timeout_semantics": "The default timeout is the cluster's, and not 5 seconds.",
    "*.test_conflict_update_excluded2": "Its table is called kv.",
    "*.test_lock_type": "BEGIN EXCLUSIVE locks the rows that it uses, and not the whole database.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="The folder that has peewee.py and tests/.")
    parser.add_argument("--installed", action="store_true", help="Test the installed peewee.")
    parser.add_argument("--quick", action="store_true", help="Run a few files of tests.")
    options = parser.parse_args()
    source = options.source.resolve()
    # The tests make files where they run.
    with tempfile.TemporaryDirectory() as name:
        shutil.copytree(source / "tests", tests := Path(name, "tests"))
        # This would import the tests of every database, and run each test a second time.
        (tests / "__init__.py").write_text("")
        files = [f"tests/{module}.py" for module in (QUICK if options.quick else MODULES)]
        title, path = ("peewee-installed", []) if options.installed else ("peewee", [source])
        arguments = [*files, "-o", "python_classes=none"]
        arguments += ["-o", "python_functions=none"]
        sys.exit(not compare(title, Path(name), arguments, "peewee_plugin", REASONS, path))


if __name__ == "__main__":
    main()
