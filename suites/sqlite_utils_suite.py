"""Runs sqlite-utils' own tests on SQLite and on Quorlite, and compares their outcomes."""

import argparse
import sys

from library_runs import compare
from sources import source_of

QUICK = ("duplicate", "enable_counts", "extract", "convert", "lookup", "m2m", "upsert")
# The command opens only files, so its tests say nothing of what a user can do.
EVERYTHING = ["tests", "--ignore-glob=tests/test_cli*.py", "--ignore=tests/test_docs.py"]
NO_STATISTICS = "ANALYZE leaves no sqlite_stat1 to read."
REASONS = {
    "*.test_analyze.*": NO_STATISTICS,
    "*.test_create.test_create_index_analyze": NO_STATISTICS,
    "*.test_create.test_insert_all_analyze*": NO_STATISTICS,
    "*.test_delete.test_delete_where_analyze": NO_STATISTICS,
    "*.test_wal.test_enable_disable_wal": "The journal mode is always WAL.",
    "*.test_wal.test_enable_wal_inside_transaction_raises": "The journal mode is always WAL.",
    "*.test_plugins.test_prepare_connection": "PRAGMA function_list has only the nodes' functions.",
    "*.test_insert_files_uses_utf8_by_default_in_ascii_locale": (
        "It runs the command in another process, which writes a real file."
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="Run a few files of tests.")
    options = parser.parse_args()
    source = source_of("sqlite-utils")
    files = [f"tests/test_{name}.py" for name in QUICK] if options.quick else EVERYTHING
    sys.exit(not compare(source.name, source, files, "sqlite_utils_plugin", REASONS))


if __name__ == "__main__":
    main()
