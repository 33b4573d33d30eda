"""Gives one node's figures in Prometheus's format, read from its parts at each scrape."""

import math
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.metadata import version
from itertools import accumulate, product

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from quorlite.nodes import damaged_rows
from quorlite.nodes.checksums import PAGE_BYTES
from quorlite.nodes.database import Database
from quorlite.protocol import fallbacks
from quorlite.protocol.answers.cluster import CatchingUp, Status
from quorlite.protocol.channel import Channel
from quorlite.protocol.errors import ERRORS_BY_CODE
from quorlite.protocol.messages import DiskUse, LossKind, Reason
from quorlite.server.host import Host
from quorlite.server.monitoring.metrics import BOUNDS_SECONDS, Metrics
from quorlite.server.node import Coordinator, Replica

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_version = cache(version)


def exposition(host: Host, status: Status) -> bytes:
    # Not the library's global registry: several nodes may share a process.
    registry = CollectorRegistry()
    registry.register(_HostCollector(host, status))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


class _HostCollector(Collector):
    def __init__(self, host: Host, status: Status) -> None:
        self._host = host
        self._status = status

    def collect(self) -> Iterator[Metric]:
        host, node = self._host, self._host.node
        info = GaugeMetricFamily("quorlite_info", "Always 1", labels=["node", "version"])
        info.add_metric([host.name, _version("quorlite")], 1)
        yield info
        yield from _of_status(self._status)
        yield from _of_requests(host.metrics)
        yield _of_fallbacks()
        yield _counter("damage_found", "Times that its database was damaged", host.damage.count)
        yield _counter("damaged_messages", "Peers' messages that were", Channel.damaged_messages)
        if node and node.coordinator:
            yield from _of_disk(node.room.use, node.database)
            yield from _of_coordinator(node.coordinator)
        if node and node.replica:
            yield from _of_replica(node.replica)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"quorlite_{name}", meaning, value)


def _counter(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily(f"quorlite_{name}", meaning, value)


def _labelled(
    family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[str, float]
) -> Metric:
    for label, value in values.items():
        family.add_metric([label], value)
    return family


def _of_requests(metrics: Metrics) -> Iterator[Metric]:
    labels, bounds = ["method", "route"], [*map(str, BOUNDS_SECONDS), "+Inf"]
    answered = CounterMetricFamily("quorlite_requests", "Requests answered", labels=labels)
    took = HistogramMetricFamily("quorlite_request_seconds", "Their latency", labels=labels)
    in_progress = 0
    for route, latencies in sorted(metrics.requests.items()):
        counts = list(accumulate(latencies.buckets))
        answered.add_metric(route, counts[-1])
        took.add_metric(route, list(zip(bounds, counts, strict=True)), latencies.seconds)
        in_progress += latencies.begun - counts[-1]
    yield from (answered, took)
    yield _gauge("requests_in_progress", "Requests being served", in_progress)
    # A series that first appears at 1 would show no increase.
    yield _labelled(
        CounterMetricFamily("quorlite_errors", "Errors answered", labels=["code"]),
        dict.fromkeys(ERRORS_BY_CODE, 0) | metrics.errors,
    )


def _of_fallbacks() -> Metric:
    family = CounterMetricFamily(
        "quorlite_fallbacks", "Times that a slow way was taken", labels=["kind", "expected"]
    )
    for kind, expected in product(fallbacks.Fallback, (True, False)):
        labels = [kind.name.lower(), str(expected).lower()]
        family.add_metric(labels, fallbacks.counts[kind, expected])
    return family


def _of_status(status: Status) -> Iterator[Metric]:
    yield _gauge("can_commit", "Whether this node reaches every majority", status.can_commit)
    yield _gauge("can_grow", "Whether it can commit writes that add data", status.can_grow)
    yield _gauge("damaged", "Whether any node reports something lost", status.damaged)
    yield _gauge("can_lose", "How many more nodes may be lost", status.can_lose)
    yield _labelled(
        GaugeMetricFamily("quorlite_can_lose_zone", "Whether it may be lost", labels=["zone"]),
        {node.zone: node.zone in status.can_lose_zones for node in status.nodes if node.zone},
    )
    yield _gauge("moving_shards", "Shards that are still to be copied somewhere", status.moving)
    yield _labelled(
        GaugeMetricFamily("quorlite_peer_up", "Whether this node has its vote", labels=["peer"]),
        {node.name: node.up for node in status.nodes if node.name != status.node},
    )
    for own in (node for node in status.nodes if node.name == status.node):
        yield _gauge("shards", "Shards that this node has a replica of", own.shards)
        if own.lag_seconds is not None:
            yield _gauge("replica_lag_seconds", "It has every older write", own.lag_seconds)
        yield from _of_catching_up(own.behind)


def _of_catching_up(behind: CatchingUp | None) -> Iterator[Metric]:
    yield _gauge("replica_behind", "Whether it lacks more than the latest writes", bool(behind))
    behind = behind or CatchingUp(0, 0, 0)
    for name, meaning, value in (
        ("replica_lacking_bytes", "About how much it lacks", behind.lacking_bytes),
        ("catch_up_bytes_per_second", "How fast that shrinks", behind.bytes_per_second),
        ("catch_up_seconds_left", "About how long it needs", behind.seconds_left),
    ):
        yield _gauge(name, meaning, math.nan if value is None else value)


def _of_disk(use: DiskUse, database: Database) -> Iterator[Metric]:
    free_bytes = database.execute("PRAGMA freelist_count").get * PAGE_BYTES
    yield _gauge("database_bytes", "The size of its database and write-ahead log", use.files)
    yield _gauge("database_free_bytes", "The part that awaits reuse", free_bytes)
    yield _gauge("disk_free_bytes", "What is free on its disk", use.free)
    yield _gauge("disk_room_bytes", "What it can add before it refuses growth", use.room)
    yield _gauge("disk_low", "Whether little of that is left", use.is_low)
    yield _gauge("disk_full", "Whether it refuses growth", use.is_full)


def _of_coordinator(coordinator: Coordinator) -> Iterator[Metric]:
    sql, opened = coordinator.sql, coordinator.transactions.by_token
    now = coordinator.cluster.supervisor.loop.time()
    oldest = next((now - each.began for each in opened.values()), 0)
    yield _gauge("open_transactions", "Interactive transactions open here", len(opened))
    yield _gauge("oldest_transaction_seconds", "The age of the oldest", oldest)
    yield _gauge("running_statements", "SQL statements running here", len(sql.running))
    yield _counter("slow_statements", "Statements past slow_statement_seconds", sql.slow_statements)
    found = sql.findings.counts()
    yield _gauge("rebuilding_tables", "Tables that take no writes yet", found.rebuilding_tables)
    yield _gauge("colliding_indexes", "Unique ones with duplicates", found.colliding_indexes)
    yield _gauge("disabled_objects", "Those that SQLite cannot run", found.disabled_objects)


def _of_replica(replica: Replica) -> Iterator[Metric]:
    counts = damaged_rows.loss_report(replica.store, 0).counts
    yield _labelled(
        GaugeMetricFamily("quorlite_losses", "What it knows to be lost", labels=["kind"]),
        {kind.value: counts.get(kind, 0) for kind in LossKind},
    )
    yield _counter("scrubs", "Passes over all of its pages", replica.scrubber.passes)
    lock_manager, ended = replica.lock_manager, replica.lock_manager.ended_waits
    yield _gauge("lock_waiters", "Transactions waiting for a lock here", lock_manager.waiters)
    yield _counter("lock_waits", "Lock waits that have ended", ended.total())
    yield _counter("lock_wait_seconds", "The time that they took", lock_manager.waited_seconds)
    yield _counter("lock_timeouts", "Waits past lock_timeout_seconds", ended[Reason.TIMED_OUT])
    yield _counter("deadlocks", "Deadlocks whose victim waited here", ended[Reason.DEADLOCK])
    prepared = replica.participant.prepared.values()
    yield _gauge("prepared_commits", "Commits voted for and not yet applied", len(prepared))
    in_doubt = sum(commit.in_doubt for commit in prepared)
    yield _gauge("commits_in_doubt", "Those whose coordinator was lost", in_doubt)
