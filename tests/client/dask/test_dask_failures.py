"""Jobs that outlive workers, nodes and changes of members."""

import os
import signal
import time
from contextlib import suppress
from urllib.request import urlopen

import pytest
from protected import until

import quorlite

ROWS = 6000
FILL = (
    f"WITH n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {ROWS}) "
    "INSERT INTO source SELECT i, printf('%.1500c', 'x') FROM n"
)


@pytest.mark.long
def test_a_job_on_worker_processes_outlives_one_of_them_and_a_node(tmp_path):
    import distributed

    from quorlite.dask import Job

    def plant_failures(node_pid):
        """In a worker. The node dies between two of its pages, and a worker between two batches."""
        from quorlite.dask import _reads

        send, atomic = _reads.send_request, quorlite.Database.atomic

        def kill_once(name, pid):
            with suppress(FileExistsError):
                (tmp_path / name).touch(exist_ok=False)
                os.kill(pid, signal.SIGKILL)

        def read_page(*arguments):
            page = send(*arguments)
            if page.cursor and arguments[0].status()["node"] == "n1":
                kill_once("node", node_pid)
            return page

        def write_batch(db, ops):
            atomic(db, ops)
            if (tmp_path / "node").exists():
                kill_once("worker", os.getpid())

        _reads.send_request, quorlite.Database.atomic = read_page, write_batch

    # A batch must be halved to fit.
    limits = {"transaction_rows": ROWS + 100, "request_bytes": 600_000}
    with (
        quorlite.local_cluster(3, limits=limits) as cluster,
        quorlite.connect(cluster.url) as db,
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path,
        ) as workers,
        distributed.Client(workers) as client,
    ):
        db.sql("CREATE TABLE source (n INTEGER PRIMARY KEY, padding TEXT)")
        # It has no key, so a row that was written twice would be there twice.
        db.sql("CREATE TABLE result (n INT, padding TEXT)")
        db.sql(FILL)
        client.run(plant_failures, cluster.pid("n1"))
        with Job(cluster.url) as job:
            db.sql("DELETE FROM source WHERE n % 10 = 0")
            assert job.write_table(job.read_table("source", npartitions=3), "result") == ROWS
        assert (tmp_path / "node").exists() and (tmp_path / "worker").exists()
        totals = db.sql("SELECT count(*), count(DISTINCT n), sum(length(padding)) FROM result")
        assert totals.rows == [[ROWS, ROWS, 1500 * ROWS]]
        assert list(db.scan()) == []


@pytest.mark.long
def test_a_snapshot_is_held_through_its_nodes_death_and_a_change_of_members_until_closed():
    from quorlite.dask import Job

    history_seconds = 3
    with quorlite.local_cluster(4, limits={"history_seconds": history_seconds}) as cluster:
        survivor = cluster.urls["n2"]
        with quorlite.connect(survivor) as db:
            db.put("k", "old")
            with Job(cluster.url) as job:
                pairs = job.read_keys()
                db.put("k", "new")
                cluster.kill("n1")
                # Every node then starts again, and forgets what it had heard of holds.
                urlopen(f"{survivor}/v1/cluster/remove", b'{"node": "n1"}').close()
                until(lambda: len((s := db.status())["nodes"]) == 3 and not s["changing"])
                time.sleep(history_seconds + 1.5)
                assert pairs.compute(scheduler="sync") == [("k", "old")]
        with pytest.raises(quorlite.SnapshotTooOld):
            until(lambda: pairs.compute(scheduler="sync") != [("k", "old")])
