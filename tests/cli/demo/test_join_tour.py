import pytest

import quorlite
from quorlite.cli.demo.join_tour import audit_join


def result(rows, strategy, bytes_moved):
    stats = {"strategies": [strategy], "bytes_moved": bytes_moved}
    return quorlite.SqlResult(["n"], rows, 0, None, 1, stats)


@pytest.mark.parametrize(
    "planned, faults",
    [
        (result([[2], [1]], "semijoin", 10), []),
        (result([[1]], "semijoin", 10), ["the planned join gave the wrong rows"]),
        (result([[1], [2]], "bloom", 10), ["the planner chose ['bloom'], not a semijoin"]),
        (result([[1], [2]], "semijoin", 99), ["the planned join moved no fewer bytes than ship"]),
    ],
)
def test_the_demo_checks_its_join(planned, faults):
    assert audit_join([[1], [2]], planned, result([[1], [2]], "ship", 99)) == faults
