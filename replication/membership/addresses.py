"""Remembers where the other nodes are, across the runs of a node."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from quorlite.protocol.catalog import Address, Catalog

# Asks a running cluster where its nodes are, or raises a QuorliteError.
FindCluster = Callable[[], Awaitable[dict[str, Address]]]


@dataclass(frozen=True)
class Addresses:
    """Holds the nodes' addresses, from the config file and from what they have said."""

    listen: str
    # Those in the config file, this node's among them.
    listed: dict[str, Address]
    dial: dict[str, str]
    # Given to a node that is to join a cluster, and must never found one.
    find_cluster: FindCluster | None = None
    heard: dict[str, Address] = field(default_factory=dict)

    def of(self, name: str, catalog: Catalog | None) -> Address:
        """Return a node's address from its own word, or else the config, or else the catalog."""
        if known := self.heard.get(name) or self.listed.get(name):
            return known
        assert catalog
        return catalog.members[name].address

    def to_dial(self, name: str, catalog: Catalog | None) -> str:
        return self.dial.get(name) or self.of(name, catalog).peer
