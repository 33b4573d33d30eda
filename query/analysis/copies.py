"""Works out which tables an INSERT ... SELECT copies, and which columns receive their values."""

from collections.abc import Sequence
from dataclasses import dataclass

from quorlite.query.analysis.compile import CompiledStatement
from quorlite.query.parse.syntax import UnrecognizedSyntax, aliased, parse_insert, parse_query
from quorlite.query.parse.tokens import Tokens, find, split, unwrapped, words
from quorlite.query.schema.model import GENERATED, Relation

# Migration tools put a column in one of these to change its type, or to fill in its NULLs.
_CONVERSIONS = ("CAST", "COALESCE", "IFNULL", "NULLIF")


@dataclass(frozen=True)
class Copy:
    """Describes the copying of one table's rows into another."""

    source: Relation
    target: Relation
    # Each pair names a column of the source, and a column of the target that gets its values.
    columns: Sequence[tuple[str, str]] = ()

    def column_for(self, name: str) -> str:
        """Return the name that a column of the source has in the target, if it is there at all."""
        receivers = [to for column, to in self.columns if column == name]
        return name if name in receivers or not receivers else receivers[0]


def copies_in(compiled: CompiledStatement) -> list[Copy]:
    """Return a copy for each other table that an INSERT selects from."""
    statement, target = compiled.statement, compiled.target
    named = {each.relation.table.id: each.relation for each in compiled.shape.references}
    read = [relation for relation in named.values() if relation is not target]
    if not (target and read and statement.verb in ("INSERT", "REPLACE")):
        return []
    insert = parse_insert(statement.tokens, statement.verb_place)
    try:
        select = parse_query(insert.source).selects[0] if insert.source else None
    except UnrecognizedSyntax:
        return [Copy(source, target) for source in read]
    if select is None or not select.sources:
        return []
    stored = [name for name, field in target.declared_names.items() if field.slot != GENERATED]
    names = [name[0].name for name in split(insert.columns.items)] if insert.columns else stored
    copies = []
    for source in read:
        given = [name for item in select.items for name in _columns_in(item, source)]
        pairs = list(zip(given, names, strict=True)) if len(given) == len(names) else []
        copies.append(Copy(source, target, pairs))
    return copies


def _columns_in(item: Tokens, source: Relation) -> list[str]:
    """Name the column behind each value of a result, or give "" for one that is computed."""
    if words(item[-2:]) in (("*",), (".", "*")):
        return list(source.declared_names)
    value = unwrapped(aliased(item)[0])
    while len(value) == 2 and value[0].word in _CONVERSIONS and (arguments := value[1].items):
        value = unwrapped(arguments[: find(arguments, ",", "AS")])
    is_column = len(value) % 2 and all(token.word == "." for token in value[1::2])
    return [value[-1].name if is_column else ""]
