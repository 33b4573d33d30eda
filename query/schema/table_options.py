"""Chooses a new table's shards from its options: `WITH (shard_key, replicas, nodes)`."""

from quorlite.protocol.catalog import EVERYWHERE_SHARD
from quorlite.protocol.errors import SqlError, Unsupported
from quorlite.query.parse.tokens import Kind, Token, folded
from quorlite.query.schema.introspection import TablePlacement
from quorlite.replication.placement import PINNABLE_MEMBERS, Placement

OPTIONS = ("shard_key", "replicas", "nodes")


def _listed(option: Token) -> list[str]:
    text = option.text[1:-1] if option.kind in (Kind.STRING, Kind.QUOTED) else option.text
    return [entry.strip() for entry in text.split(",")]


def placing_of(options: dict[str, Token], placement: Placement) -> TablePlacement:
    """Check a CREATE TABLE's options, and return the shards and shard key that they ask for."""
    for name in options:
        if name not in OPTIONS:
            raise SqlError(f"no such table option: {name}. There are {', '.join(OPTIONS)}.")
    shard_key = [folded(n) for n in _listed(options["shard_key"])] if "shard_key" in options else []
    members, catalog = placement.members, placement.catalog
    nodes = members
    if "nodes" in options:
        named = _listed(options["nodes"])
        if unknown := [node for node in named if node not in members]:
            raise SqlError(f"no such node: {unknown[0]!r}. The cluster has {', '.join(members)}.")
        nodes = [member for member in members if member in named]
    replicas = min(catalog.replicas, len(nodes))
    if "replicas" in options:
        counts = {"all": len(nodes)} | {str(count): count for count in range(1, len(nodes) + 1)}
        if options["replicas"].name not in counts:
            raise SqlError(
                f"replicas must be 'all' or from 1 to {len(nodes)}, the number of nodes."
            )
        if options["replicas"].name == "all" and "nodes" not in options:
            return TablePlacement((EVERYWHERE_SHARD,), shard_key)
        replicas = counts[options["replicas"].name]
    if "nodes" not in options and ("replicas" not in options or replicas == catalog.replicas):
        return TablePlacement(tuple(range(len(catalog.shards))), shard_key)
    if len((catalog.target or catalog.map).slots) > PINNABLE_MEMBERS:
        raise Unsupported(f"Placing a table needs a cluster of {PINNABLE_MEMBERS} nodes or fewer.")
    ring = nodes * 2
    shards = (placement.pin(ring[first : first + replicas]) for first in range(len(nodes)))
    return TablePlacement(tuple(dict.fromkeys(shards)), shard_key)
