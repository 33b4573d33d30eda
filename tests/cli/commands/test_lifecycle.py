"""A year in a cluster's life, on real processes and under load."""

import shutil

import pytest

import quorlite
from quorlite._local.cluster import free_addresses
from quorlite._local.processes import write_config
from quorlite._transport import nodes as _nodes
from quorlite.cli.demo.audit import audit_transfers, read_all
from quorlite.cli.demo.transfers import BANK_PREFIX, TransferOutcome, Transfers


@pytest.fixture
def founders():
    # Short, so that a newcomer cannot do with the log alone.
    with quorlite.local_cluster(nodes=3, limits={"history_seconds": 2}) as cluster:
        yield cluster


@pytest.mark.long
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
        before_backup = transfers.outcomes.copy()
        cli.succeeds("backup", tmp_path / "backup.db")
        transfers.wait_for_more(20)

    assert {*transfers.outcomes.values()} == {TransferOutcome.ACKNOWLEDGED}
    founders.kill("n2")
    with quorlite.connect(founders.url) as db:
        assert audit_transfers(transfers.outcomes, read_all(db, BANK_PREFIX)) == []

    with quorlite.local_cluster(nodes=3) as other, quorlite.connect(other.url) as db:
        cli.succeeds("restore", tmp_path / "backup.db", "--url", other.url)
        # A later transfer may be there or not, but only whole.
        known = dict.fromkeys(transfers.outcomes, TransferOutcome.UNKNOWN) | before_backup
        assert audit_transfers(known, read_all(db, BANK_PREFIX)) == []


@pytest.mark.long
def test_a_client_and_a_directory_outlast_the_only_node_that_they_knew(
    cli, tmp_path, wait_until, monkeypatch
):
    monkeypatch.setattr(_nodes, "REDISCOVER_SECONDS", 0)
    free, config = free_addresses(), tmp_path / "n2.toml"
    write_config(config, {"n2": (next(free), next(free))}, 3)
    with quorlite.local_cluster(nodes=1) as first, quorlite.connect(first.url) as db:
        db.put("k", 1)
        options = ["--config", config, "--name", "n2", "--dir", tmp_path / "n2"]
        cli.spawn("node", *options, "--join", first.url)
        wait_until(lambda: [node["shards"] for node in db.status()["nodes"]] == [32, 32])
        assert (
            "Healthy" in cli.spawn("cluster", "remove", "n1", "--url", first.url).communicate()[0]
        )
        assert db.get("k") == 1
        first.stop("n1")
        first.start("n1")
        first.wait_until_healthy()
        assert "n1 was removed" in (first.directory / "n1.log").read_text()


@pytest.mark.long
def test_a_local_cluster_reopens_without_a_removed_node_or_its_directory(cli, tmp_path):
    with quorlite.local_cluster(nodes=2, directory=tmp_path) as cluster:
        quorlite.connect(cluster.url).put("k", 1)
        assert "Healthy" in cli.spawn("cluster", "remove", "n2", "--url", cluster.url).stdout.read()
    shutil.rmtree(tmp_path / "n2")
    with quorlite.local_cluster(nodes=2, directory=tmp_path) as cluster:
        assert quorlite.connect(cluster.urls["n1"]).get("k") == 1
