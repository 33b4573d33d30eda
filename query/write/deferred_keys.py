"""Checks at the commit the deferred foreign keys that a transaction's statements have broken."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from quorlite.coordinator.transaction import Transaction
from quorlite.protocol.items import Item, Values
from quorlite.query.analysis.links import Link, links_in
from quorlite.query.execute.session import Scope, StatementSession
from quorlite.query.parse.tokens import folded
from quorlite.query.schema.foreign_keys import foreign_keys_in
from quorlite.query.write.children import (
    Query,
    has_children,
    violation,
)


@dataclass(eq=False)
class DeferredCheck:
    """Holds keys that had children and no parent after a statement, for the commit to look at.

    Each statement adds a new link to a chain, so that going back to a savepoint undoes its own.
    """

    session: StatementSession
    query: Query
    orphans: Mapping[Link, set[Values]]
    earlier: "DeferredCheck | None"

    def __post_init__(self) -> None:
        self.scope = self.session.scope

    async def items(self) -> Sequence[Item]:
        return ()

    async def further_items(self, txn: Transaction) -> Sequence[Item]:
        return ()

    async def write(self, txn: Transaction) -> None:
        """Raise unless each key now has a parent or no children. This writes nothing."""
        suspects: defaultdict[tuple[Scope | None, Link], set[Values]] = defaultdict(set)
        latest: dict[Scope | None, StatementSession] = {}
        check: DeferredCheck | None = self
        while check:
            latest.setdefault(check.scope, check.session)
            for link, keys in check.orphans.items():
                suspects[check.scope, link] |= keys
            check = check.earlier
        for (scope, link), keys in suspects.items():
            # The markers that the statements locked keep their tables as they were.
            session = await latest[scope].again(txn, scope)
            await self._check(session, link, sorted(keys, key=repr))

    async def _check(self, session: StatementSession, was: Link, values: list[Values]) -> None:
        """Check a link as it is now, since the transaction may have changed the schema."""
        schema, table = session.schema, was.child.table.id
        while table in session.context.moved:
            table = session.context.moved[table]
        if (child := schema.by_id.get(table)) is None:
            return
        slots = [field.slot for field in was.in_child.fields]
        for key in foreign_keys_in(schema).of(child):
            if [child.declared_names[folded(name)].slot for name in key.columns] != slots:
                continue
            link = links_in(schema).link(key)
            lookup = link or replace(was, child=child, key=replace(was.key, columns=key.columns))
            keys = values
            if link:
                items = list(filter(None, map(link.item_of, values)))
                parents = await session.read(link.parent, items, exclusive=False)
                keys = [each for each, row in zip(values, parents, strict=True) if not row]
            if await has_children(session, self.query, lookup, keys):
                raise violation()
