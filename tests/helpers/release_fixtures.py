"""The directories that tests/make_release_fixtures.py has kept, one archive for each SQLite."""

import json
import tarfile
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"
BUILDS = ("3.40", "mixed", "3.53", "icu")
# In the ICU build's fixtures, each has the same two rows, and something that the pin cannot run.
TABLES_WITH_MISSING_PARTS = (
    "indexed",
    "uniquely_indexed",
    "with_check",
    "with_default",
    "with_generated",
    "with_collation",
    "viewed",
)


def archive_of(build):
    return FIXTURES / f"storage-2-sqlite-{build}.tar.xz"


def unpack(build, directory):
    """Write n1, n2 and n3 there, and give the ids in `stream` whose writes were acknowledged."""
    with tarfile.open(archive_of(build)) as archive:
        archive.extractall(directory, filter="data")
    return json.loads((directory / "acknowledged.json").read_text())
