"""Gives a table placement options as near to its old ones as the new cluster allows."""

from collections.abc import Sequence

from quorlite.cli.common.terminal import counted, quoted
from quorlite.protocol.answers.bulk import TableFacts
from quorlite.query.parse.tokens import tokenize


def placed(
    sql: str, table: TableFacts, primary_key: Sequence[str], members: Sequence[str]
) -> tuple[str, list[str]]:
    """Give a CREATE TABLE with its options, and a sentence on each option that had to change."""
    options, notices, name = {}, [], quoted(table.name)
    if table.shard_key not in ([], list(primary_key)):
        if listed := _listed(table.shard_key):
            options["shard_key"] = listed
        else:
            notices.append(f"{name} is sharded by its primary key: no option can name its columns.")
    replicas = table.replicas
    if isinstance(replicas, int):
        nodes = [node for node in table.nodes if node in members]
        # The number of copies matters more than where they are.
        if len(nodes) < replicas:
            nodes = []
        if nodes != table.nodes:
            notices.append(
                f"{name} was on {', '.join(table.nodes)}, which this cluster does not all have; "
                f"it is now on {', '.join(nodes or members)}."
            )
        if nodes:
            options["nodes"] = f"'{','.join(nodes)}'"
        if replicas > len(members):
            notices.append(
                f"{name} had {replicas} replicas, and this cluster has "
                f"{counted(len(members), 'node')}; it now has {len(members)}."
            )
        options["replicas"] = str(min(replicas, len(members)))
    elif replicas:
        options["replicas"] = "'all'"
    if not options:
        return sql, notices
    # Not at the very end, where a comment would swallow them.
    head = sql[: tokenize(sql)[-1].end]
    return f"{head} WITH ({', '.join(f'{k} = {v}' for k, v in options.items())})", notices


def _listed(columns: Sequence[str]) -> str | None:
    """List names for an option, if it can spell them all. An option has no escapes."""
    if any("," in column or column != column.strip() for column in columns):
        return None
    text = ",".join(columns)
    return next((f"{mark}{text}{mark}" for mark in "'\"`" if mark not in text), None)
