"""Picks out inline statements, which work on a few rows by key and cannot take long.

They can join a convoy, and run on the event loop: a trip to a thread costs more than they do.
"""

from quorlite.protocol import limits
from quorlite.protocol.catalog import KV
from quorlite.protocol.messages import Claim
from quorlite.query.analysis.access_paths import ByKey, lookup_of
from quorlite.query.analysis.compile import CompiledStatement
from quorlite.query.parse.parameters import Parameters
from quorlite.query.parse.tokens import find
from quorlite.query.schema.model import marker

INLINE_ROWS = 16
INLINE_BYTES = 64 * limits.KIB


def expected_claims(compiled: CompiledStatement, parameters: Parameters) -> list[Claim] | None:
    """Return the locks on the rows and markers that an inline statement will read.

    Return None if it would need a second round of locks, and so cannot join a convoy.
    """
    statement, target = compiled.statement, compiled.target
    tokens = statement.tokens
    if statement.explain or statement.restoring or not statement.waits_for_locks:
        return None
    if compiled.parents is None or compiled.effects.may_fail_partly:
        return None
    if compiled.insertion:
        # Such a statement expects to find its keys taken.
        if (
            tokens[1].word != "INTO"
            or statement.verb != "INSERT"
            or find(tokens, "ON") < len(tokens)
        ):
            return None
    elif compiled.sets_a_key or (target and target.uniques and statement.verb == "DELETE"):
        return None
    claims: list[Claim] = []
    shards = {target.table.id: target.shards[0]} if target else {}
    for parent in compiled.parents:
        if item := parent.item(parameters):
            claims.append(Claim(item, False, True))
            shards[parent.link.parent.table.id] = item.shard
    for reference in compiled.shape.references:
        lookup = lookup_of(reference, parameters)
        if (
            not isinstance(lookup, ByKey)
            or lookup.unique
            # A convoy writes materialized views only once all of its members have run.
            or reference.relation.derivation
            or not 0 < len(lookup.items) <= INLINE_ROWS
        ):
            return None
        exclusive = reference.relation.table.id in compiled.exclusive
        claims += [Claim(item, exclusive, True) for item in lookup.items]
        shards[reference.relation.table.id] = lookup.items[0].shard
    return claims + [
        Claim(marker(t, shard), False, True) for t, shard in shards.items() if t != KV.id
    ]
