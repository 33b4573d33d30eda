"""Turns a table's options, `shard_key`, `replicas` and `nodes`, into its placement, and back."""

from typing import Literal

from msgspec.structs import replace

from quorlite.protocol.catalog import COUNCIL_SHARD, EVERYWHERE_SHARD, Catalog
from quorlite.protocol.errors import SqlError, Unsupported
from quorlite.protocol.items import Record
from quorlite.query.parse.tokens import Kind, Token, folded
from quorlite.query.schema.foreign_keys import primary_key_in
from quorlite.query.schema.introspection import TablePlacement
from quorlite.query.schema.model import Relation, Schema
from quorlite.replication.placement import PINNABLE_MEMBERS, Placement, is_movable, replicas_in
from quorlite.replication.spreading import laid_out

OPTIONS = ("shard_key", "replicas", "nodes")
Replicas = int | Literal["all"] | None


class TableOptions(Record, frozen=True):
    """Holds the values of a table's options. An empty one stands for the default."""

    shard_key: tuple[str, ...] = ()
    replicas: Replicas = None
    nodes: tuple[str, ...] = ()


DEFAULTS = TableOptions()


def _listed(option: Token) -> tuple[str, ...]:
    if option.word == "DEFAULT":
        return ()
    text = option.text[1:-1] if option.kind in (Kind.STRING, Kind.QUOTED) else option.text
    return tuple(entry.strip() for entry in text.split(","))


def with_given(options: TableOptions, given: dict[str, Token], members: list[str]) -> TableOptions:
    """Check the options that a statement gives, and put them in the place of earlier ones."""
    for name in given:
        if name not in OPTIONS:
            raise SqlError(f"no such table option: {name}. There are {', '.join(OPTIONS)}.")
    if "shard_key" in given:
        options = replace(options, shard_key=tuple(map(folded, _listed(given["shard_key"]))))
    if "nodes" in given:
        options = replace(options, nodes=_listed(given["nodes"]))
        if unknown := [node for node in options.nodes if node not in members]:
            raise SqlError(f"no such node: {unknown[0]!r}. The cluster has {', '.join(members)}.")
    if "replicas" in given:
        most = len(set(options.nodes or members))
        counts: dict[str, Replicas] = {"all": "all", "default": None}
        counts |= {str(count): count for count in range(1, most + 1)}
        if given["replicas"].name not in counts:
            raise SqlError(f"replicas must be 'all' or from 1 to {most}, the number of nodes.")
        options = replace(options, replicas=counts[given["replicas"].name])
    return options


def placing_of(options: TableOptions, placement: Placement) -> TablePlacement:
    """Return the shards and the shard key that options ask for, among the present members."""
    catalog, members = placement.catalog, placement.members
    stated = tuple(name for name in OPTIONS if getattr(options, name))
    named = [member for member in members if member in options.nodes]
    nodes = named or members
    wanted = len(nodes) if options.replicas == "all" else options.replicas or catalog.replicas
    if not named and options.replicas == "all":
        return TablePlacement((EVERYWHERE_SHARD,), options.shard_key, stated)
    if not named and wanted == catalog.replicas:
        return TablePlacement(tuple(range(len(catalog.shards))), options.shard_key, stated)
    intended = catalog.target or catalog.map
    if len(intended.slots) > PINNABLE_MEMBERS:
        raise Unsupported(f"Placing a table needs a cluster of {PINNABLE_MEMBERS} nodes or fewer.")
    groups = laid_out(len(nodes), nodes, min(wanted, len(nodes)), intended.zones)
    shards = (placement.pin(group, movable=not named) for group in groups)
    return TablePlacement(tuple(dict.fromkeys(shards)), options.shard_key, stated)


def replicas_and_nodes(relation: Relation, catalog: Catalog) -> tuple[Replicas, list[str]]:
    """Return the `replicas` and `nodes` that would give a table its shards."""
    if relation.shards == (EVERYWHERE_SHARD,):
        return "all", []
    if relation.shards[0] <= COUNCIL_SHARD:
        return None, []
    intended = replace(catalog.target or catalog.map, lost=())
    groups = [replicas_in(intended, shard) for shard in relation.shards]
    nodes = {node for group in groups for node in group}
    anywhere = is_movable(relation.shards[0]) or nodes == set(intended.nodes)
    return max(map(len, groups)), [] if anywhere else sorted(nodes)


def options_of(relation: Relation, schema: Schema, catalog: Catalog) -> TableOptions:
    """Return the options that a table was given, or that its placement shows it to have had."""
    declared = relation.fields[: relation.declared]
    fields = (relation.by_slot[part.slot] for part in relation.key[: relation.shard_parts])
    shard_key = tuple(dict.fromkeys(folded(field.name) for field in fields if field in declared))
    primary_key = tuple(dict.fromkeys(primary_key_in(schema.sql_of[folded(relation.name)])))
    stated = relation.stated or ()
    if "shard_key" not in stated and shard_key == primary_key:
        shard_key = ()
    replicas, nodes = replicas_and_nodes(relation, catalog)
    if "replicas" not in stated and replicas == min(catalog.replicas, len(nodes)):
        replicas = None
    return TableOptions(shard_key, replicas, tuple(nodes))
