"""Compiles a statement to learn its columns, and does not run it."""

from quorlite.query.analysis import foreign_key_check
from quorlite.query.commands.fixed_pragmas import columns_of
from quorlite.query.parse.statement import DEFINITIONS, Statement
from quorlite.query.scratch.results import Result
from quorlite.query.statement_runner import StatementRunner


class DescribingRunner(StatementRunner):
    """Gives a result that has a statement's columns and no rows."""

    async def run(self, statement: Statement) -> Result:
        if statement.verb == "PRAGMA" and foreign_key_check.is_pragma(statement):
            statement = foreign_key_check.as_query(statement)
        if command := statement.command:
            return Result(
                columns_of(command.name, command.value) if command.verb == "PRAGMA" else ()
            )
        if statement.verb in DEFINITIONS or statement.sets_statistics:
            return Result()
        compiled = await self.check(statement)
        if statement.explain:
            return Result(["plan"])
        return Result(compiled.columns, declared_types=compiled.declared_types)
