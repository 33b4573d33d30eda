"""A run on real processes reads the nodes' files while those are being written."""

from random import Random

import apsw
import pytest

from quorlite.chaos.real import target as real


@pytest.mark.long
async def test_a_file_that_cannot_be_read_is_a_leftover_and_not_a_crash(tmp_path, monkeypatch):
    def unreadable(*_):
        raise apsw.NotADBError("file is not a database")

    async with real.real_target(tmp_path, 1, 1, Random(0), None) as target:
        monkeypatch.setattr(real, "connect_replica", unreadable)
        [found] = await target.leftovers()
    assert "file is not a database" in found
