"""A statement that failed under NOWAIT gives the same error when its request is repeated."""

import pytest

from quorlite.protocol import errors
from support import simulated, sql


@simulated()
async def test_a_repeat_gets_lock_not_available_again(sim):
    await sim["n1"].script(
        "CREATE TABLE jobs (id INTEGER PRIMARY KEY)", "INSERT INTO jobs VALUES (1)"
    )
    holder = await sim["n1"].begin(sql("SELECT * FROM jobs FOR UPDATE"))
    claim = sql("DELETE FROM jobs WHERE id IN (SELECT id FROM jobs LIMIT 1 FOR UPDATE NOWAIT)")
    with pytest.raises(errors.LockNotAvailable):
        await sim["n2"].atomic(claim, key="claim")
    await holder.rollback()
    with pytest.raises(errors.LockNotAvailable):
        await sim["n3"].atomic(claim, key="claim")
    assert await sim["n1"].rows("SELECT * FROM jobs") == [[1]]


def test_every_error_can_be_found_by_its_code():
    kinds = (kind for kind in vars(errors).values() if isinstance(kind, type))
    codes = {kind.code for kind in kinds if issubclass(kind, errors.QuorliteError)}
    assert codes - {errors.QuorliteError.code} == errors.ERRORS_BY_CODE.keys()
