"""Defines the routes behind `quorlite verify`."""

from collections.abc import Iterable

import msgspec

from quorlite.coordinator.lease_repair import repair_leases
from quorlite.protocol import verify_api
from quorlite.protocol.answers.cluster import Damage, PagesChecked, RowsCompared
from quorlite.protocol.catalog import KV, SCHEMA
from quorlite.protocol.errors import BadRequest, DataLost, NotFound, Unavailable
from quorlite.protocol.items import Item
from quorlite.protocol.messages import (
    AskLosses,
    GiveUp,
    LossKind,
    LossReport,
    RaiseClock,
    Refusal,
    Scrub,
)
from quorlite.protocol.operations import SqlStatement
from quorlite.query.schema.lock_names import LockNames
from quorlite.replication.damage.comparison import BEFORE_ALL, compare_page
from quorlite.server.api.route import Route, RouteInput
from quorlite.server.monitoring import damage
from quorlite.server.node import Coordinator

# A request goes on for this long, so that a large database needs few of them.
WORK_SECONDS = 0.5
NAMED_ROWS = 1000


async def check_pages(node: Coordinator, request: RouteInput) -> object:
    cluster, name = node.cluster, request.body.node
    if name not in cluster.placement.catalog.members:
        raise NotFound(f"There is no node {name!r}.")
    now = cluster.supervisor.loop.time
    start, until = request.body.start, now() + WORK_SECONDS
    while start is not None and now() < until:
        answer = await cluster.peers.ask(name, Scrub(start))
        if isinstance(answer, Refusal):
            raise Unavailable(f"{name} is down, or has stepped aside to mend its database.")
        start = answer.next
    return {"next": start}


async def compare_rows(node: Coordinator, request: RouteInput) -> object:
    cluster, cursor = node.cluster, bytes.fromhex(request.body.cursor)
    try:
        after = msgspec.msgpack.decode(cursor, type=Item) if cursor else BEFORE_ALL
        if not (0 <= after.table < 2**63 and 0 <= after.shard < 2**63):
            raise msgspec.DecodeError
    except msgspec.DecodeError:
        raise BadRequest("`cursor` must be one that an earlier answer gave.") from None
    page = await compare_page(cluster.placement, cluster.peers, cluster.council, after)
    return {
        "rows": page.rows,
        "outvoted": dict(page.outvoted),
        "unreachable": page.unheard,
        "cursor": page.last and msgspec.msgpack.encode(page.last).hex(),
    }


async def list_damage(node: Coordinator, _: RouteInput) -> object:
    reports, unreachable = await _losses(node)
    names = LockNames(await node.sql.recent_schema())
    problems = list(damage.sentences(reports, names, NAMED_ROWS))
    return {"problems": problems, "unreachable": unreachable}


async def accept_loss(node: Coordinator, request: RouteInput) -> object:
    reports, unreachable = await _losses(node)
    if unreachable:
        raise Unavailable(
            f"{', '.join(unreachable)} may have what is lost, and cannot be reached. Start or "
            "remove each of them first. Nothing was given up."
        )
    # Unique values and materialized views must follow the rows that are left. That is asked for
    # first, so that no crash forgets it. The rebuild waits at each lost row until it is given up.
    if _may_touch_sql(reports.values()):
        reindex = SqlStatement(sql="REINDEX")
        try:
            await node.requests.atomic([await node.sql.parse(reindex)])
        except DataLost:
            await _give_up(node, reports, SCHEMA.id)
            await node.requests.atomic([await node.sql.parse(reindex)])
    await _give_up(node, reports)
    # A replica that was behind may have heard of a loss only after its own turn.
    await _give_up(node, [name for name, left in (await _losses(node))[0].items() if left.counts])
    # This is done even with no loss left, since an earlier request may have ended just above.
    await repair_leases(node.cluster)
    return await list_damage(node, request)


async def _give_up(node: Coordinator, names: Iterable[str], table: int | None = None) -> None:
    cluster = node.cluster
    version = await cluster.council.snapshot() + 1
    await cluster.peers.quorum(RaiseClock(version), [cluster.council.members])
    for name in names:
        if isinstance(await cluster.peers.ask(name, GiveUp(version, table)), Refusal):
            raise Unavailable(f"{name} has stopped answering. Ask again once it is up.")


async def _losses(node: Coordinator) -> tuple[dict[str, LossReport], list[str]]:
    cluster = node.cluster
    members = list(cluster.placement.catalog.members)
    asked = dict.fromkeys(members, AskLosses(NAMED_ROWS))
    reports = (await cluster.peers.poll(asked, [(name,) for name in members])).answers
    return reports, [name for name in members if name not in reports]


def _may_touch_sql(reports: Iterable[LossReport]) -> bool:
    """Say whether some loss may be in another table than `kv`."""
    return any(
        sum(report.counts.values()) > len(report.first)
        or any(loss.kind is LossKind.RECENT or loss.item.table != KV.id for loss in report.first)
        for report in reports
    )


ROUTES = (
    Route(
        "POST",
        "/v1/verify/pages",
        "Check some of a node's pages against their checksums",
        PagesChecked,
        check_pages,
        body=verify_api.PagesToCheck,
        administers=True,
    ),
    Route(
        "POST",
        "/v1/verify/rows",
        "Compare some rows between their replicas, and mend those that are outvoted",
        RowsCompared,
        compare_rows,
        body=verify_api.RowsToCompare,
        administers=True,
    ),
    Route("GET", "/v1/verify/damage", "What is damaged or lost", Damage, list_damage),
    Route(
        "POST",
        "/v1/verify/accept-loss",
        "Give up what no replica has, and clear the reports of losses",
        Damage,
        accept_loss,
        administers=True,
    ),
)
