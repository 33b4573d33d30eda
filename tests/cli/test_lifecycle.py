"""A year in a cluster's life, on real processes and under load."""

import pytest

import quorlite
from quorlite._local_cluster import free_addresses
from quorlite._processes import write_config
from quorlite.cli.audit import audit_transfers, read_all
from quorlite.cli.transfers import BANK_PREFIX, Outcome, Transfers


@pytest.fixture
def founders():
    # Short, so that a newcomer cannot do with the log alone.
    with quorlite.local_cluster(nodes=3, limits={"history_seconds": 2}) as cluster:
        yield cluster


def test_a_cluster_grows_loses_a_node_and_is_restored_elsewhere(
    founders, cli, tmp_path, wait_until
):
    cli.environment["QUORLITE_URL"] = founders.url
    free, joined = free_addresses(), {}
    with quorlite.connect(founders.url) as db, Transfers(list(founders.urls.values())) as transfers:

        def whole(count):
            status = db.status()
            return sum(node["up"] for node in status["nodes"]) == count and not status["changing"]

        transfers.wait_for_more(50)
        for name in ("n4", "n5"):
            config = tmp_path / f"{name}.toml"
            write_config(config, {name: (next(free), next(free))}, 3)
            options = ["--config", config, "--name", name, "--dir", tmp_path / name]
            joined[name] = cli.spawn("node", *options, "--join", founders.urls["n1"])
        wait_until(lambda: whole(5))
        assert {node["shards"] for node in db.status()["nodes"]} == {38, 39}

        founders.kill("n1")
        transfers.wait_for_more(20)
        assert "cluster remove n1" in cli.succeeds("status")
        for name in ("n1", "n5"):
            said, progress = cli.spawn("cluster", "remove", name).communicate()
            assert "Healthy" in said
            assert "of 64 shards to copy" in progress
        assert joined["n5"].wait() == 0
        assert "Add a node first" in cli.fails("cluster", "remove", "n2")
        transfers.wait_for_more(20)

    assert {*transfers.outcomes.values()} == {Outcome.ACKNOWLEDGED}
    founders.kill("n2")
    with quorlite.connect(founders.url) as db:
        assert audit_transfers(transfers.outcomes, read_all(db, BANK_PREFIX)) == []
