"""Finds the part of a schema that a statement needs, so that the rest costs it nothing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from quorlite.query.parse.tokens import folded
from quorlite.query.schema.foreign_keys import foreign_keys_in
from quorlite.query.schema.model import Relation, Schema


@dataclass(frozen=True, slots=True)
class SchemaPart:
    """Names some tables and views, each of which comes with its indexes and triggers."""

    names: frozenset[str]
    # SQLite acts on a parent's children by the order of their creation, which is this.
    siblings: Sequence[Sequence[str]] = ()

    def can_follow(self, created: Sequence[str]) -> bool:
        """Say whether siblings keep their order if those that are missing come after these."""
        for names in self.siblings:
            earlier = list(filter(set(names).__contains__, created))
            if earlier != names[: len(earlier)]:
                return False
        return True


def part_for(
    schema: Schema, named: Iterable[str], written: Sequence[Relation], linked: Sequence[Relation]
) -> SchemaPart:
    """Return what a statement names or writes, and the other ends of its foreign keys.

    `named` may have words that name nothing. SQLite looks for every parent of a table that it
    writes, and for just those children that it has.
    """
    keys, others = foreign_keys_in(schema), {folded(each.name) for each in linked}
    names, siblings = {*named, *others}, []
    for table in written:
        names.update([folded(table.name)], (key.parent for key in keys.of(table)))
        children = list(dict.fromkeys(key.child for key in keys.to(table) if key.child in others))
        if len(children) > 1:
            siblings.append(sorted(children, key=schema.places_of.__getitem__))
    return SchemaPart(frozenset(name for name in names if name in schema.places_of), siblings)
