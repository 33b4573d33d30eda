"""Describes a statement's searches for EXPLAIN."""

from quorlite.query.schema.model import ROW_ORDER, Schema
from quorlite.query.search.access import Access
from quorlite.query.search.compile import Search


def searches_in_words(search: Search, schema: Schema) -> list[str]:
    return [_in_words(access, may_stop, schema) for access, may_stop in search.loops]


def _in_words(access: Access, may_stop: bool, schema: Schema) -> str:
    relation = schema.by_id[access.table]
    skipping = ", skipping locked rows" * access.skipping
    if access.index is None:
        return f"get {relation.name} by primary key{skipping}"
    index = next(each for each in relation.searchable if each.name == access.index)
    names = [name.strip('"') for name in (*index.spelled, *[ROW_ORDER] * len(index.terms))]
    tests = [f"{name} {operator} ?" for name, operator in zip(names, access.equal, strict=False)]
    tests += [
        f"{names[len(access.equal)]} {operator}{' ?' * (operator != 'NOTNULL')}"
        for operator in access.bounds
    ]
    through = "primary key" if index is relation.searchable[0] else f"index {index.name}"
    return (
        f"{'scan' if access.is_scan else 'search'} {relation.name} by {through}"
        + f" ({' AND '.join(tests)})" * bool(tests)
        + ", backwards" * access.reverse
        + ", as far as is needed" * may_stop
        + skipping
    )
