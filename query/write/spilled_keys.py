"""Adds to SQLite's own enforcement of foreign keys on whole tables, for a spilled write.

SQLite acts on the children and judges each immediate key. It cannot judge a deferred one, and
knows nothing of a connection that has not chosen whether to enforce them.
"""

from collections import Counter

import apsw

from quorlite.protocol.items import Values
from quorlite.query.analysis.effects import Effects
from quorlite.query.analysis.links import Link, links_in
from quorlite.query.execute.session import StatementSession
from quorlite.query.schema.foreign_keys import CHANGING_ACTIONS
from quorlite.query.scratch.database import ScratchDatabase
from quorlite.query.write.children import Query
from quorlite.query.write.deferred_keys import Orphans, defer_check, orphans_sql
from quorlite.query.write.enforcement import unchosen_action
from quorlite.query.write.spilled_changes import SpilledChanges

_INSERT, _UPDATE, _DELETE = apsw.SQLITE_INSERT, apsw.SQLITE_UPDATE, apsw.SQLITE_DELETE


class SpilledKeys:
    """Compares the orphans that deferred keys have after a write with those that they had."""

    def __init__(self, session: StatementSession, scratch: ScratchDatabase, effects: Effects):
        links, linked = links_in(session.schema), {each.table.id for each in effects.linked}
        touched = (k for each in effects.written for k in (*links.of(each), *links.to(each)))
        self._links = [
            link
            for link in dict.fromkeys(touched)
            if {link.child.table.id, link.parent.table.id} <= linked
        ]
        self._session = session
        self._scratch = scratch
        self._effects = effects
        self._most = session.cluster.limits.transaction_rows // 10 + 1
        self._before: dict[Link, Counter[Values]] = {}

    async def open(self) -> None:
        """Look at the tables before the write."""
        for link in self._links:
            if link.key.deferred or self._session.settings.defer_foreign_keys:
                self._before[link] = await self._scratch.run(self._orphans, link)

    def refuse_unchosen_actions(self, changes: SpilledChanges) -> None:
        """Refuse what may be a REPLACE that changed children, unless that was asked for."""
        if self._session.settings.foreign_keys is not None or not self._effects.may_replace:
            return
        done = {(table, operation) for table, operation, _ in changes.counts}
        for link in self._links:
            parent, child = link.parent.name, link.child.name
            replaces = (parent, _DELETE) in done and done & {(parent, _INSERT), (parent, _UPDATE)}
            acted = changes.counts[child, _DELETE, True] or changes.counts[child, _UPDATE, True]
            if link.key.on_delete in CHANGING_ACTIONS and replaces and acted:
                raise unchosen_action("REPLACE", link)

    async def defer_new_orphans(self, query: Query) -> None:
        """Have the commit look at the keys that have gained orphans, or at all if they are many."""
        orphans: Orphans = {}
        now = {link: await self._scratch.run(self._orphans, link) for link in self._before}
        gained = {link: after - self._before[link] for link, after in now.items()}
        # SQLite counts an older orphan too if its key is set, even to what it was.
        is_counted, _ = self._scratch.connection.status(apsw.SQLITE_DBSTATUS_DEFERRED_FKS)
        suspects = now if is_counted and not any(gained.values()) else gained
        for link, after in now.items():
            if len(after) == self._most:
                orphans[link] = None
            elif new := set(suspects[link]):
                orphans[link] = new | set(map(link.as_in_parent, new))
        if orphans:
            defer_check(self._session, query, orphans)

    def _orphans(self, link: Link) -> Counter[Values]:
        places = ", ".join(f"c{place}" for place in range(len(link.order)))
        sql = f"{orphans_sql(link, '*, count(*)')} GROUP BY {places} LIMIT {self._most}"
        return Counter({row[:-1]: row[-1] for row in self._scratch.execute(sql)})
