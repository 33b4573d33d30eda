"""Describes damage and losses in the user's words, from what each replica reports."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime

from quorlite.protocol import limits
from quorlite.protocol.catalog import KV
from quorlite.protocol.items import Item
from quorlite.protocol.messages import Loss, LossKind, LossReport, Wanted
from quorlite.query.schema.lock_names import LockNames

GIVE_UP = "`quorlite verify --accept-loss`"


def sentences(reports: Mapping[str, LossReport], names: LockNames, shown: int) -> Iterator[str]:
    """Give a sentence for each kind of loss at each node, naming up to `shown` rows in each."""
    # Several replicas report the same undone writes and disputed rows.
    shared: defaultdict[LossKind, dict[str, None]] = defaultdict(dict)
    totals: defaultdict[LossKind, int] = defaultdict(int)
    for node, report in sorted(reports.items()):
        for kind, count in report.counts.items():
            losses = [loss for loss in report.first if loss.kind is kind]
            named = dict.fromkeys(_name(loss, names) for loss in losses)
            # Many markers of one table have one name.
            count -= len(losses) - len(named)
            if kind is LossKind.ROW:
                yield (
                    f"Damage to the disk of {node} has taken {_listed(named, count, shown)}. "
                    "Other replicas make good what they have. A key can be put again. Give the "
                    f"rest up with {GIVE_UP}."
                )
            elif kind is LossKind.TABLE:
                yield (
                    f"Damage to the disk of {node} has taken rows whose keys are not known, from "
                    f"{_listed(named, len(named), shown)}. Restore a backup, or go on without them "
                    f"with {GIVE_UP}."
                )
            elif kind is LossKind.RECENT:
                since = min(loss.version for loss in losses)
                which = f"writes from after {_when(since)}" if since > 1 else "its latest writes"
                yield (
                    f"Damage to the disk of {node} may have taken {which}, in shards that have no "
                    f"other replica. Check them, and then run {GIVE_UP}."
                )
            else:
                shared[kind] |= named
                totals[kind] = max(totals[kind], count, len(shared[kind]))
    if undone := shared[LossKind.UNDONE]:
        yield (
            "Acknowledged writes were lost, as when a node is started on an older copy of its "
            f"directory: to {_listed(undone, totals[LossKind.UNDONE], shown)}. Each is back unless "
            "it has been overwritten, but transactions may have missed it. Check them, and then "
            f"run {GIVE_UP}."
        )
    if disputed := shared[LossKind.DISPUTED]:
        yield (
            "The replicas are damaged and have no majority on "
            f"{_listed(disputed, totals[LossKind.DISPUTED], shown)}. Write those again, and then "
            "run `quorlite verify`."
        )


def _name(loss: Loss, names: LockNames) -> str:
    item = loss.item
    if loss.kind is LossKind.TABLE:
        return "kv" if item.table == KV.id else names.of(Wanted(item.table, False, b"", True))
    return name_of(item, names)


def name_of(item: Item, names: LockNames) -> str:
    return names.of(Wanted(item.table, False, item.key[: limits.SHOWN_KEY_BYTES]))


def _listed(named: Mapping[str, None], count: int, shown: int) -> str:
    first = list(named)[:shown]
    return ", ".join(first) + (f" and {count - len(first):,} more" if count > len(first) else "")


def _when(version: int) -> str:
    moment = datetime.fromtimestamp(version / 1e6, UTC)
    return f"version {version} (about {moment:%Y-%m-%d %H:%M:%S} UTC)"
