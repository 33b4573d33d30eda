"""Keeps a compiled statement's recipe: which keys it reads, for any parameters.

An inline statement cannot take long on a few rows. It then runs on the event loop, since a trip to
a thread costs more than it does. If it names them by key, it can join a convoy too.
"""

from collections.abc import Container

from quorlite.protocol import limits
from quorlite.protocol.catalog import KV
from quorlite.protocol.messages import Claim
from quorlite.query.analysis.access_paths import AccessPath, ByKey
from quorlite.query.analysis.foreseen_parents import Reference
from quorlite.query.analysis.shape import Shape
from quorlite.query.parse.parameters import Parameters
from quorlite.query.parse.statement import Statement
from quorlite.query.parse.tokens import find
from quorlite.query.schema.model import Relation, marker

INLINE_ROWS = 16
# A search counts the transaction's own writes too, and rows that it has fetched in vain.
INLINE_SEARCH_ROWS = 64
INLINE_BYTES = 64 * limits.KIB


class Recipe:
    """Says how each table reference is read, and what an inline statement will lock."""

    def __init__(
        self,
        shape: Shape,
        target: Relation | None = None,
        exclusive: Container[int] = (),
        parents: list[Reference] | None = None,
    ) -> None:
        """`parents` is given if the statement needs no keys but those and its references'."""
        self.paths = [AccessPath(reference) for reference in shape.references]
        self.is_by_key = all(path.is_by_key for path in self.paths)
        # A convoy writes materialized views only once all of its members have run.
        is_direct = not any(path.unique or path.relation.derivation for path in self.paths)
        self._parents = parents if self.is_by_key and is_direct else None
        self._target = target
        self._exclusive = exclusive

    def expected_claims(self, parameters: Parameters) -> list[Claim] | None:
        """Return the locks on the rows and markers that an inline statement will read.

        Return None if it would need a second round of locks, and so cannot join a convoy.
        """
        if self._parents is None:
            return None
        claims: list[Claim] = []
        shards = {target.table.id: target.shards[0]} if (target := self._target) else {}
        for parent in self._parents:
            if item := parent.item(parameters):
                claims.append(Claim(item, False, True))
                shards[parent.link.parent.table.id] = item.shard
        for path in self.paths:
            lookup, table = path.lookup(parameters), path.relation.table.id
            if not (isinstance(lookup, ByKey) and 0 < len(lookup.items) <= INLINE_ROWS):
                return None
            for item in lookup.items:
                claims.append(Claim(item, table in self._exclusive, True))
            shards[table] = lookup.items[0].shard
        for table, shard in shards.items():
            if table != KV.id:
                claims.append(Claim(marker(table, shard), False, True))
        return claims


def locks_in_one_round(statement: Statement, target: Relation | None, sets_a_key: bool) -> bool:
    """Say whether a statement's run is likely to lead to no keys that its text does not give."""
    tokens = statement.tokens
    if statement.explain or statement.restoring or not statement.waits_for_locks:
        return False
    if statement.verb in ("INSERT", "REPLACE"):
        # Any other insert expects to find its keys taken.
        is_plain = statement.verb == "INSERT" and tokens[1].word == "INTO"
        return is_plain and find(tokens, "ON") == len(tokens)
    return not (sets_a_key or (target and target.uniques and statement.verb == "DELETE"))
