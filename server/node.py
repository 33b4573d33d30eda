"""Wires up all the parts of one run of a node, which lasts until it stops or fails."""

import asyncio
from dataclasses import dataclass
from itertools import chain, count

from quorlite.coordinator.cluster import Cluster
from quorlite.coordinator.commit import Committer
from quorlite.coordinator.deadlock.detector import DeadlockDetector, WaitReporter
from quorlite.coordinator.expiry import Expiry
from quorlite.coordinator.interactive import InteractiveTransactions
from quorlite.coordinator.key_queue import KeyQueue
from quorlite.coordinator.recovery import recover
from quorlite.coordinator.requests import Requests
from quorlite.coordinator.settlement import DecisionCollector
from quorlite.coordinator.watch.feed import ChangeFeed
from quorlite.nodes.admission import Admission
from quorlite.nodes.database import Database
from quorlite.nodes.identity import Identity
from quorlite.nodes.lock_manager import LockManager
from quorlite.nodes.participant import Participant, Prepared
from quorlite.nodes.range_reader import RangeReader
from quorlite.nodes.reader import Reader
from quorlite.nodes.room import Room
from quorlite.nodes.shedding import drop_marks
from quorlite.nodes.store import Store
from quorlite.nodes.upkeep import IndexBuilder, Reclaimer
from quorlite.protocol.calls import Dispatcher
from quorlite.protocol.catalog import Member
from quorlite.protocol.limits import HEARTBEAT_SECONDS
from quorlite.protocol.runtime import Runtime
from quorlite.protocol.supervisor import Supervisor
from quorlite.query.engine import Engine
from quorlite.query.execute.fragment_server import FragmentServer
from quorlite.query.execute.schema_cache import SchemaCache
from quorlite.query.schema.lock_names import LockNames
from quorlite.query.write.sequences import forget_unused_counters
from quorlite.query.write.sweeper import sweep_abandoned_tables
from quorlite.replication.acceptor import Acceptor, forget_epochs
from quorlite.replication.catch_up import CatchUp
from quorlite.replication.collection import Collector
from quorlite.replication.council import Council
from quorlite.replication.counters import Counters
from quorlite.replication.damage.audit import Auditor
from quorlite.replication.damage.comparison import RowHasher
from quorlite.replication.damage.mending import Mender, VersionSource
from quorlite.replication.damage.scrubbing import Scrubber
from quorlite.replication.damage_log import DamageLog
from quorlite.replication.first_reads import FirstReads, serve_first_reads
from quorlite.replication.holds import Holds
from quorlite.replication.membership.addresses import Addresses
from quorlite.replication.membership.copying import Copier
from quorlite.replication.membership.links import Membership
from quorlite.replication.membership.readiness import Readiness
from quorlite.replication.membership.reconfigurer import Reconfigurer
from quorlite.replication.peers import Peers
from quorlite.replication.placement import Placement, Unit, holders_of, sets_of
from quorlite.replication.progress import ClusterProgress
from quorlite.replication.reads import Reads
from quorlite.replication.reservations import Reservations
from quorlite.replication.shortfall import ShortfallMeter
from quorlite.replication.time_left import TimeLeft
from quorlite.server.config.file import Config
from quorlite.server.monitoring.damage import name_of
from quorlite.server.monitoring.monitor import Monitor
from quorlite.server.repairs import rebuild_after_repairs


@dataclass(frozen=True)
class Replica:
    """Holds the parts with which a node stores shards and votes."""

    store: Store
    lock_manager: LockManager
    participant: Participant
    site: FragmentServer
    acceptor: Acceptor | None
    scrubber: Scrubber
    meter: ShortfallMeter


@dataclass(frozen=True)
class Coordinator:
    """Holds the parts with which a node serves its clients' requests."""

    cluster: Cluster
    progress: ClusterProgress
    requests: Requests
    transactions: InteractiveTransactions
    sql: Engine
    monitor: Monitor
    reconfigurer: Reconfigurer
    feed: ChangeFeed
    schemas: SchemaCache


class Node:
    """Opens a node's database, joins its cluster, and starts its replica and its coordinator."""

    def __init__(
        self,
        config: Config,
        name: str,
        addresses: Addresses,
        runtime: Runtime,
        supervisor: Supervisor,
        damage: DamageLog,
    ) -> None:
        self._damage = damage
        self.supervisor = supervisor
        self.database = Database(runtime.disk, supervisor)
        self.room = Room(name, runtime.disk, self.database, supervisor, config.limits)
        self.identity = Identity(name, self.database, runtime)
        self.peers = Peers(name, supervisor, config.limits.majority_timeout_seconds)
        self._dispatcher = Dispatcher()
        self._holds = Holds(self.peers, self._dispatcher, supervisor)
        self.membership = Membership(
            config.plan,
            addresses,
            self.identity,
            self.database,
            runtime.network,
            supervisor,
            self._dispatcher,
            self.peers,
        )
        # Both are None until the cluster has formed, and the replica stays so without a vote.
        self.coordinator: Coordinator | None = None
        self.replica: Replica | None = None
        self._address, self._zone = addresses.listed[name], config.nodes[name].zone
        self._limits = config.limits
        self._runtime = runtime

    @property
    def awaits_comparison(self) -> bool:
        return self.replica is not None and self.replica.scrubber.holds_requests

    @property
    def takes_requests(self) -> bool:
        return not (self.coordinator is None or self.membership.ending or self.awaits_comparison)

    async def start(self) -> None:
        # No id with this boot number may leave the node until the number is on disk.
        await self.database.synced()
        placement = Placement(await self.membership.join())
        placement.learn(self.database.recall("pinned", list[int]) or ())
        placement.on_pinned.append(
            lambda _: self.supervisor.run(self.database.remember, "pinned", placement.pinned)
        )
        council = Council(placement.council, self.peers, self.supervisor, self._runtime.random)
        progress = ClusterProgress(
            placement, self.peers, self._dispatcher, self.supervisor, self.identity
        )
        if self.membership.voting:
            self.replica = self._start_replica(placement, council, progress)
        self.membership.connect()
        self.coordinator = self._start_coordinator(placement, council, progress)

    def prepare_to_stop(self) -> None:
        """Store what spares the next run some work. It is durable after the next sync."""
        if replica := self.replica:
            # What is not flushed comes back as prepared, and locks its keys until it is recovered.
            replica.store.flush()
            if replica.acceptor:
                replica.acceptor.counters.lower_ceilings()

    def _start_replica(
        self, placement: Placement, council: Council, progress: ClusterProgress
    ) -> Replica:
        name, peers, database = self.identity.name, self.peers, self.database
        supervisor, dispatcher = self.supervisor, self._dispatcher

        def start_recovery(prepared: Prepared) -> None:
            supervisor.spawn(recover(prepared, council, peers, catch_up, self._runtime.random))

        held, readiness = placement.held_by(name), Readiness(database, peers)
        shed = drop_marks(database, held)
        store = Store(database, founding=placement.catalog.epoch == 0)
        store.shards_held = lambda: chain.from_iterable(placement.units_on(name))
        self.membership.before_ending = self.prepare_to_stop
        admission = Admission(self.room, store)
        copier = Copier(placement, peers, dispatcher, database, store, self.room)
        catch_up = CatchUp(
            placement,
            peers,
            council,
            dispatcher,
            database,
            store,
            admission,
            copier,
            readiness,
            self.identity.boot,
            self._damage,
        )
        lock_manager = LockManager(
            supervisor, dispatcher, store, self.identity.boot, self._limits.lock_timeout_seconds
        )
        participant = Participant(
            name, supervisor, dispatcher, database, store, admission, lock_manager, start_recovery
        )
        reader = Reader(supervisor, dispatcher, store, admission, participant, held)
        RangeReader(name, supervisor, dispatcher, store, lock_manager, participant, reader, held)
        WaitReporter(lock_manager, peers, council, supervisor)
        site = FragmentServer(supervisor, dispatcher, peers, store, catch_up, self._runtime)
        supervisor.spawn(readiness.get_ready(placement.catalog, participant, store, held))
        supervisor.spawn(IndexBuilder(database, store, self.room, self._runtime).run())
        supervisor.spawn(Reclaimer(database, store).run())
        supervisor.spawn(copier.run())
        supervisor.spawn(catch_up.run())
        meter = ShortfallMeter(
            placement,
            peers,
            council,
            dispatcher,
            database,
            store,
            admission,
            participant,
            progress,
            catch_up,
        )
        supervisor.spawn(meter.run())
        scrubber = self._guard_against_damage(
            placement, council, progress, store, participant, catch_up, shed
        )

        def start_collector(unit: Unit) -> None:
            if name in placement.units[unit]:
                collector = Collector(
                    unit, store, self.room, council, progress, self._holds, self._limits
                )
                supervisor.spawn(collector.run())

        for unit in placement.units:
            start_collector(unit)
        placement.on_pinned.append(start_collector)
        if acceptor := self._start_acceptor(placement, readiness):
            participant.read_clock = council.read_own_clock = acceptor.reading
            serve_first_reads(dispatcher, acceptor, reader)
        return Replica(store, lock_manager, participant, site, acceptor, scrubber, meter)

    def _guard_against_damage(
        self,
        placement: Placement,
        council: Council,
        progress: ClusterProgress,
        store: Store,
        participant: Participant,
        catch_up: CatchUp,
        shed: dict[int, int],
    ) -> Scrubber:
        peers, database, damage = self.peers, self.database, self._damage
        supervisor, dispatcher, disk = self.supervisor, self._dispatcher, self._runtime.disk
        RowHasher(placement, peers, dispatcher, supervisor, database, store, catch_up, damage)
        VersionSource(placement.held_by(peers.name), shed, dispatcher, database, store)
        mender = Mender(placement, peers, dispatcher, supervisor, database, store, damage)
        auditor = Auditor(
            placement, peers, council, progress, dispatcher, database, store, self.identity, damage
        )
        scrubber = Scrubber(placement, peers, council, progress, dispatcher, disk, database, store)
        self.membership.on_misled = auditor.note_misled
        participant.on_recovered = auditor.report_unseen
        supervisor.spawn(mender.run())
        supervisor.spawn(auditor.run())
        supervisor.spawn(scrubber.check_pages())
        supervisor.spawn(scrubber.compare_replicas())
        supervisor.spawn(scrubber.discard_damaged_files())
        return scrubber

    def _start_acceptor(self, placement: Placement, readiness: Readiness) -> Acceptor | None:
        if self.identity.name not in placement.council:
            # Should it return, it must not bring decisions that the council has since sealed off.
            self.database.execute("DELETE FROM decisions")
            return None
        forget_epochs(self.database, placement.catalog.epoch)
        counters = Counters(self._dispatcher, self.database, self.supervisor)
        acceptor = Acceptor(self._dispatcher, self.database, self._runtime.wall_micros, counters)
        DeadlockDetector(self._dispatcher, self.peers, self.supervisor)
        old, *new = sets_of(placement.council)
        if new and self.identity.name in new[0]:
            self.supervisor.spawn(readiness.fetch_acceptor_state(acceptor, old))
        return acceptor

    async def _rebuild(self, sql: Engine) -> None:
        """Start rebuilding derived data, but only once an upgrade's rows have been compared."""
        # That also lets the log name the rows that are outvoted.
        await sql.recent_schema()
        while self.awaits_comparison:
            await asyncio.sleep(HEARTBEAT_SECONDS)
        await sql.rebuilder.run()

    def _start_coordinator(
        self, placement: Placement, council: Council, progress: ClusterProgress
    ) -> Coordinator:
        identity, peers, supervisor = self.identity, self.peers, self.supervisor
        # Boots are counted by directory, so a name alone is only its founder's.
        origin = identity.name
        if not (self.membership.voting and placement.catalog.members[origin].founder):
            origin += f"/{identity.directory}"
        settlement = DecisionCollector(origin, identity.boot, peers, council, progress)
        supervisor.spawn(settlement.forget_this_boot())
        supervisor.spawn(settlement.forget_earlier_boots())
        timers = self.replica.store.timers if self.replica else None
        time_left = TimeLeft(placement, peers, self._dispatcher, timers, self._runtime.wall_micros)
        supervisor.spawn(time_left.compare_timers())
        txn_ids = ((origin, identity.boot, number) for number in count(1))
        reads = Reads(placement, peers, supervisor)
        cluster = Cluster(
            supervisor,
            self._limits,
            placement,
            peers,
            council,
            reads,
            FirstReads(placement, peers, council, reads, supervisor),
            time_left,
            self._holds,
            Committer(peers, council, settlement, supervisor),
            Reservations(placement.council, peers, supervisor, self._runtime.random, txn_ids),
            txn_ids,
            self._runtime.wall_micros,
        )
        key_queue = KeyQueue(cluster)
        transactions = InteractiveTransactions(cluster, key_queue, self._runtime.random)
        schemas = SchemaCache(cluster, self.database.synced)
        sql = Engine(cluster, progress, self._runtime, schemas, self.database.connection.pragma)
        supervisor.spawn(self._rebuild(sql))
        self._damage.name_of = lambda item: name_of(item, LockNames(schemas.latest))
        lock_manager = self.replica.lock_manager if self.replica else None
        store = self.replica.store if self.replica else None
        monitor = Monitor(
            cluster, self._dispatcher, transactions, sql, lock_manager, store, self._runtime
        )
        acceptor = self.replica.acceptor if self.replica else None
        if acceptor:
            supervisor.spawn(cluster.reservations.keep_up(acceptor.counters))
            seconds = self._limits.history_seconds
            supervisor.spawn(forget_unused_counters(acceptor.counters, schemas, seconds))
        if self.replica:
            supervisor.spawn(sweep_abandoned_tables(cluster, schemas, self.replica.store))
        electors = Council(holders_of(placement.council), peers, supervisor, self._runtime.random)
        reconfigurer = Reconfigurer(
            self.membership,
            placement,
            peers,
            council,
            electors,
            acceptor,
            progress,
            schemas.tables_by_shard,
        )
        supervisor.spawn(reconfigurer.follow_tables())
        own = Member(identity.directory, self._address, zone=self._zone)
        supervisor.spawn(reconfigurer.run(own))
        requests = Requests(cluster, key_queue)
        requests.forwarding.serve(
            self._dispatcher, sql.parse_forwarded, lambda: self.takes_requests
        )
        if self.replica:
            expiry = Expiry(
                cluster,
                requests,
                self.replica.store,
                self.replica.lock_manager.locks,
                self._dispatcher,
            )
            supervisor.spawn(expiry.delete_what_is_due())
            losses = self.replica.store.losses
            supervisor.spawn(rebuild_after_repairs(losses, schemas, sql, requests))
        return Coordinator(
            cluster,
            progress,
            requests,
            transactions,
            sql,
            monitor,
            reconfigurer,
            ChangeFeed(cluster),
            schemas,
        )
