"""SQLite's temporary files: when they sync and pause, and what they leave behind."""

import errno
import os
import tempfile
from types import SimpleNamespace

import apsw
import pytest

from quorlite.nodes import temporary_files
from quorlite.nodes.temporary_files import TemporaryFile
from quorlite.protocol.errors import DiskFull, Overloaded
from quorlite.query.schema.errors import translated

PAGE = bytes(4096)
FLAGS = apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_CREATE | apsw.SQLITE_OPEN_TEMP_DB


@pytest.fixture
def file(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(temporary_files, "BYTES_BETWEEN_SYNCS", 10 * len(PAGE))
    monkeypatch.setattr(temporary_files, "BYTES_BETWEEN_PAUSES", 5 * len(PAGE))
    opened = TemporaryFile([FLAGS | apsw.SQLITE_OPEN_DELETEONCLOSE | apsw.SQLITE_OPEN_EXCLUSIVE, 0])
    yield opened
    opened.xClose()


@pytest.mark.parametrize(
    ("rewritten", "syncs", "pauses"), [([], 4, 3), (range(40), 7, 7), ([7, 3, 30, 12] * 50, 4, 3)]
)
def test_only_appended_and_sequential_writes_count(file, monkeypatch, rewritten, syncs, pauses):
    synced, paused = [], []
    monkeypatch.setattr(os, "fsync", synced.append)
    monkeypatch.setattr(temporary_files, "time", SimpleNamespace(sleep=paused.append))
    for number in [*range(40), *rewritten]:
        file.xWrite(PAGE, number * len(PAGE))
    assert (len(synced), len(paused), file.xFileSize()) == (syncs, pauses, 40 * len(PAGE))


def test_it_has_no_name_and_keeps_no_descriptor(file, tmp_path):
    descriptor = file._descriptor
    file.xWrite(b"kept and cut", 0)
    file.xTruncate(4)
    assert (file.xRead(4, 0), file.xFileSize(), list(tmp_path.iterdir())) == (b"kept", 4, [])
    file.xClose()
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)


@pytest.mark.parametrize(("code", "kind"), [(errno.ENOSPC, DiskFull), (errno.EIO, Overloaded)])
def test_a_failed_sync_is_the_nodes_error_and_not_the_statements(file, monkeypatch, code, kind):
    def fail(_):
        raise OSError(code, "Refused")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(apsw.Error, match="TMPDIR has failed: Refused") as raised:
        file.xWrite(10 * PAGE, 0)
    assert type(translated(raised.value)) is kind
