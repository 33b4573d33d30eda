"""Enforces foreign keys for one write, by fetching the parents and children that SQLite looks up.

A child locks its parent's key, shared. Removing that key takes its exclusive lock, so the two never
overlap, and the children that are then fetched are all that there are.

Most writes remove no parent's key and find every parent. Only the others are run again with
SQLite's own enforcement on, which carries out the actions and gives the verdict.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import filterfalse

from msgspec import Struct

from quorlite.coordinator.transaction import lost_locks, too_many_rows
from quorlite.protocol.errors import ConstraintViolation
from quorlite.protocol.items import Item, Values
from quorlite.query.analysis.effects import Effects, changed_by_update
from quorlite.query.analysis.links import LOCKING, Link, links_in
from quorlite.query.execute.fetch import rows_by_key
from quorlite.query.execute.session import StatementSession
from quorlite.query.schema.foreign_keys import CHANGING_ACTIONS
from quorlite.query.schema.model import Relation
from quorlite.query.scratch.database import ScratchDatabase
from quorlite.query.write.change_capture import CapturedWrite, TableWrite
from quorlite.query.write.children import (
    FIRST_CHILDREN,
    Query,
    children_of,
    has_children,
    violation,
)
from quorlite.query.write.deferred_keys import defer_check

# This maps the item of each parent's key to its values.
Keys = dict[Item, Values]
# This has stored rows loaded into the scratch database, and says whether it lacked any.
Load = Callable[[Relation, Mapping[Item, Values]], bool]


def unchosen_action(cause: str, link: Link) -> ConstraintViolation:
    """Return the refusal of an implicit delete, for a connection that has not chosen."""
    return ConstraintViolation(
        f"{cause} would delete rows of {link.parent.name}, and ON DELETE {link.key.on_delete} "
        f"would change their children in {link.child.name}. Run PRAGMA foreign_keys = ON to have "
        "that done, or PRAGMA foreign_keys = OFF to leave the children alone."
    )


class _Involved(Struct):
    """Holds the keys of one link that a run depends on."""

    # Children that were written refer to these, and newly to those.
    referred: Keys = {}
    newly_referred: Keys = {}
    deleted: Keys = {}
    updated: Keys = {}
    replaced: Keys = {}


class Enforcement:
    """Holds what one write has fetched for its foreign keys, over all its runs."""

    def __init__(
        self,
        session: StatementSession,
        scratch: ScratchDatabase,
        effects: Effects,
        query: Query,
        load: Load,
    ) -> None:
        # This is true once SQLite's own enforcement is needed.
        self.is_native = False
        self._session = session
        self._scratch = scratch
        self._effects = effects
        self._query = query
        self._load = load
        self._links = links_in(session.schema)
        self._involved: dict[Link, _Involved] = {}
        self._orphans: dict[Link, set[Values]] = {}
        # The children of these keys have been fetched, and of those only some.
        self._fetched: defaultdict[Link, set[Item]] = defaultdict(set)
        self._partly: defaultdict[Link, set[Item]] = defaultdict(set)

    def inspect(self, run: CapturedWrite) -> None:
        """Find the keys that a run has left with children and no parent, before it is undone.

        SQLite only counts them, and can lose count over the parents that have not been loaded.
        """
        self._orphans = {}
        for link, keys in self._keys_of(run).items() if self.is_native else ():
            suspects = keys.newly_referred | keys.deleted | keys.updated
            rows = self._scratch.execute(link.orphans_query) if suspects else ()
            if orphans := {values for values in rows if link.item_of(values) in suspects}:
                # Children that have not been loaded may spell the parent's values otherwise.
                self._orphans[link] = orphans | set(map(link.as_in_parent, orphans))

    def note(self, run: CapturedWrite) -> None:
        """Work out which keys a run depends on. Like `inspect`, this is for a worker's thread."""
        self._involved = self._keys_of(run)

    async def fetch(self, run: CapturedWrite) -> bool:
        """Lock and read what the run depends on, and say whether it must be made again."""
        involved = self._involved
        if not self.is_native:
            removes = any(keys.deleted or keys.updated for keys in involved.values())
            if not removes and await self._has_every_parent(run):
                return False
            self._scratch.leave_loop()
        lacked, self.is_native = not self.is_native, True
        for link, keys in involved.items():
            if keys.referred:
                self._rely_on_parent(link)
                rows = await rows_by_key(self._session, link.parent, sorted(keys.referred), False)
                lacked |= self._load(link.parent, {item: row for item, row in rows.items() if row})
            lacked |= await self._fetch_children(link, keys.deleted, link.key.on_delete, True)
            lacked |= await self._fetch_children(link, keys.updated, link.key.on_update, False)
        if not lacked and (run.is_kept or not run.failure):
            lacked = await self._fetch_remaining_children()
        return lacked

    async def refuse_unchosen_actions(self) -> None:
        """Refuse a REPLACE that changes children, unless the connection has asked for that."""
        for link, keys in self._involved.items() if self._is_unchosen else ():
            acts = link.key.on_delete in CHANGING_ACTIONS
            if acts and await has_children(
                self._session, self._query, link, keys.replaced.values()
            ):
                raise unchosen_action("REPLACE", link)

    def judge(self) -> None:
        """Refuse a write that leaves an orphan, or else have the commit look at it again."""
        if self._orphans:
            deferring = self._session.settings.defer_foreign_keys
            if not all(deferring or link.key.deferred for link in self._orphans):
                raise violation()
            if self._session.transaction.convoy:
                # A later member's parent would pass for this one's. Each member then runs alone.
                raise lost_locks()
            defer_check(self._session, self._query, self._orphans)

    @property
    def _is_unchosen(self) -> bool:
        return self._session.settings.foreign_keys is None

    def _keys_of(self, run: CapturedWrite) -> dict[Link, _Involved]:
        involved: defaultdict[Link, _Involved] = defaultdict(_Involved)
        for table in run.tables.values():
            for link in self._links.of(table.relation):
                for values, is_new in self._references(link, table):
                    if item := link.item_of(values):
                        involved[link].referred[item] = values
                        if is_new:
                            involved[link].newly_referred[item] = values
            for link in self._links.to(table.relation) if table.removed else ():
                for old, new, _ in table.changes:
                    values = link.in_parent.of(old) if old else (None,)
                    item = link.item_of(values)
                    if item and not (new and values == link.in_parent.of(new)):
                        (involved[link].updated if new else involved[link].deleted)[item] = values
                for values in map(link.in_parent.of, table.replaced):
                    if item := link.item_of(values):
                        involved[link].replaced[item] = values
        return involved

    def _references(self, link: Link, table: TableWrite) -> Iterator[tuple[Values, bool]]:
        """Yield the values whose parent SQLite looks up, each with whether to make sure of it."""
        assigned = self._effects.assigned.get(link.key.child, set())
        changed = changed_by_update(link.child, assigned) if assigned else assigned
        is_set = not changed.isdisjoint(link.key.columns)
        # SQLite cannot judge a deferred key here, and counts even one that is set to what it was.
        counts = is_set and (link.key.deferred or self._session.settings.defer_foreign_keys)
        # Once it checks anything of an updated row, SQLite checks its reference to its own table.
        is_set |= self.is_native and link.child is link.parent
        for old, new, _ in table.changes:
            if new and (old is None or is_set):
                values = link.in_child.of(new)
                yield values, counts or old is None or link.in_child.of(old) != values

    async def _has_every_parent(self, run: CapturedWrite) -> bool:
        for link, keys in self._involved.items():
            own = run.tables.get(link.parent.table.id)
            added = (own.entries if link.unique else own.writes) if own else {}
            if items := sorted(filterfalse(added.get, keys.referred)):
                self._rely_on_parent(link)
                if None in await self._session.read(link.parent, items, exclusive=False):
                    return False
        return True

    def _rely_on_parent(self, link: Link) -> None:
        if link.unique:
            self._session.require_fresh(link.parent)
        self._session.rely_on([link.parent], [])

    async def _fetch_children(self, link: Link, keys: Keys, action: str, deleted: bool) -> bool:
        """Load the children of some parents, and say whether the database lacked any.

        Those that are sure to be deleted are followed at once, which saves a run for each level.
        """
        lacked, pending = False, [(link, keys, action)]
        while pending:
            link, keys, action = pending.pop()
            changes = action in CHANGING_ACTIONS
            known = self._fetched[link] if changes else self._fetched[link] | self._partly[link]
            wanted = {item: values for item, values in keys.items() if item not in known}
            ending = LOCKING if changes else f"LIMIT {FIRST_CHILDREN}"
            rows = await children_of(self._session, self._query, link, wanted.values(), ending)
            is_all, rows = changes or len(rows) < FIRST_CHILDREN, link.among(rows, wanted.values())
            if len(rows) > (most := self._session.cluster.limits.transaction_rows):
                raise too_many_rows(most)
            (self._fetched if is_all else self._partly)[link].update(wanted)
            children = {link.child.item(row): row for row in rows}
            if changes:
                await self._session.lock_rows(link.child, list(children), True, wait=True)
            lacked |= self._load(link.child, children)
            if deleted and action == "CASCADE" and rows:
                doomed = [row for row in rows if link.item_of(link.in_child.of(row)) in wanted]
                for further in self._links.to(link.child):
                    named = ((further.item_of(v), v) for v in map(further.in_parent.of, doomed))
                    pending.append((further, {i: v for i, v in named if i}, further.key.on_delete))
        return lacked

    async def _fetch_remaining_children(self) -> bool:
        """Load all the children of the parents whose first few did not stand in the way."""
        lacked = False
        for link, keys in self._involved.items():
            in_the_way = set(map(link.item_of, self._orphans.get(link, ())))
            unsettled = self._partly[link] - self._fetched[link] - in_the_way
            wanted = {i: v for i, v in (keys.deleted | keys.updated).items() if i in unsettled}
            rows = await children_of(self._session, self._query, link, wanted.values(), "")
            self._fetched[link].update(wanted)
            lacked |= self._load(link.child, {link.child.item(row): row for row in rows})
        return lacked
