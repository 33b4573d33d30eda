"""Checks at the commit the deferred foreign keys that a transaction's statements have broken."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from quorlite.coordinator.transaction import Transaction
from quorlite.protocol.catalog import SCHEMA
from quorlite.protocol.items import Item, Values
from quorlite.query.analysis.links import Link, links_in
from quorlite.query.execute.session import Scope, StatementSession
from quorlite.query.parse.tokens import folded, quoted
from quorlite.query.schema.foreign_keys import foreign_keys_in
from quorlite.query.write.children import (
    Query,
    has_children,
    violation,
)

# These keys of each link had children and no parent. None stands for too many to list.
Orphans = dict[Link, set[Values] | None]


def defer_check(
    session: StatementSession, query: Query, orphans: Mapping[Link, set[Values] | None]
) -> None:
    """Have the commit look again at keys that a statement has left without their parents."""
    earlier = session.transaction.deferred.get(SCHEMA.id)
    assert isinstance(earlier, DeferredCheck | None)
    session.transaction.defer(SCHEMA.id, DeferredCheck(session, query, orphans, earlier))


def orphans_sql(link: Link, results: str, has_parent: bool = True) -> str:
    """Return a query over the children that lack a parent, whose columns are c0, c1 and so on."""
    places = [f"c{place}" for place in range(len(link.order))]
    columns = ", ".join(quoted(field.name) for field in link.in_child.fields)
    every = f"SELECT {columns} FROM main.{quoted(link.child.name)}"
    return (
        f'WITH "quorlite orphans" ({", ".join(places)}) '
        f"AS ({link.orphans_query if has_parent else every}) "
        f'SELECT {results} FROM "quorlite orphans" WHERE {" NOTNULL AND ".join(places)} NOTNULL'
    )


@dataclass(eq=False)
class DeferredCheck:
    """Holds keys that had children and no parent after a statement, for the commit to look at.

    Each statement adds a new link to a chain, so that going back to a savepoint undoes its own.
    """

    session: StatementSession
    query: Query
    orphans: Mapping[Link, set[Values] | None]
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
        wholly: set[tuple[Scope | None, Link]] = set()
        latest: dict[Scope | None, StatementSession] = {}
        check: DeferredCheck | None = self
        while check:
            latest.setdefault(check.scope, check.session)
            for link, keys in check.orphans.items():
                suspects[check.scope, link] |= keys or set()
                if keys is None:
                    wholly.add((check.scope, link))
            check = check.earlier
        for (scope, link), keys in suspects.items():
            # The markers that the statements locked keep their tables as they were.
            session = await latest[scope].again(txn, scope)
            listed = None if (scope, link) in wholly else sorted(keys, key=repr)
            await self._check(session, link, listed)

    async def _check(
        self, session: StatementSession, was: Link, values: list[Values] | None
    ) -> None:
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
            if values is None:
                sql = f"{orphans_sql(lookup, '1', has_parent=bool(link))} LIMIT 1"
                if await self.query(session, sql, [], None):
                    raise violation()
                continue
            keys = values
            if link:
                items = list(filter(None, map(link.item_of, values)))
                parents = await session.read(link.parent, items, exclusive=False)
                keys = [each for each, row in zip(values, parents, strict=True) if not row]
            if await has_children(session, self.query, lookup, keys):
                raise violation()
