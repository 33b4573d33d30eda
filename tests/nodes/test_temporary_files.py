"""Which writes of a temporary file bring on a sync."""

import apsw
import pytest

from quorlite.nodes import temporary_files
from quorlite.nodes.temporary_files import TemporaryFile

PAGE = bytes(4096)


@pytest.mark.parametrize(
    ("rewritten", "syncs"), [([], 4), (range(40), 7), ([7, 3, 30, 12] * 50, 4)]
)
def test_only_appended_and_sequential_writes_count(monkeypatch, rewritten, syncs):
    monkeypatch.setattr(temporary_files, "BYTES_BETWEEN_SYNCS", 10 * len(PAGE))
    synced = []
    monkeypatch.setattr(TemporaryFile, "xSync", lambda _, flags: synced.append(flags))
    flags = apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_CREATE | apsw.SQLITE_OPEN_DELETEONCLOSE
    file = TemporaryFile("", None, [flags | apsw.SQLITE_OPEN_TEMP_DB, 0])
    for number in [*range(40), *rewritten]:
        file.xWrite(PAGE, number * len(PAGE))
    assert (len(synced), file.xFileSize()) == (syncs, 40 * len(PAGE))
    file.xClose()
