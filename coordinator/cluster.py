"""Bundles what a transaction needs from the node that coordinates it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from quorlite.coordinator.commit import Committer
from quorlite.protocol.limits import Limits
from quorlite.protocol.messages import TxnId
from quorlite.protocol.supervisor import Supervisor
from quorlite.replication.council import Council
from quorlite.replication.first_reads import FirstReads
from quorlite.replication.holds import Holds
from quorlite.replication.peers import Peers
from quorlite.replication.placement import Placement
from quorlite.replication.reads import Reads
from quorlite.replication.reservations import Reservations
from quorlite.replication.time_left import TimeLeft


@dataclass(frozen=True)
class Cluster:
    """Gives a transaction its access to the other nodes, for one epoch of the catalog."""

    supervisor: Supervisor
    limits: Limits
    placement: Placement
    peers: Peers
    council: Council
    reads: Reads
    first_reads: FirstReads
    time_left: TimeLeft
    holds: Holds
    committer: Committer
    reservations: Reservations
    txn_ids: Iterator[TxnId]
    # Only for transactions' ages, which choose a deadlock's victim.
    wall_micros: Callable[[], int]
    # The slots that the indexes on `kv` read, if it has any. A stale idea costs only a conflict.
    indexed_kv_slots: set[int] = field(default_factory=set)
    # This node's transactions that have asked for a lock, and not yet ended.
    lock_holders: dict[TxnId, None] = field(default_factory=dict)
