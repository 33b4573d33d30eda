"""Holds the pools and caches that all of a node's statements share."""

from dataclasses import dataclass
from random import Random

from quorlite.query.analysis.compile import CompiledStatement, Rules
from quorlite.query.analysis.resolution import Resolved
from quorlite.query.commands.fixed_pragmas import OwnFile
from quorlite.query.execute.fetch import PlannerContext
from quorlite.query.execute.search_choice import Searches
from quorlite.query.parse.statement import Statement
from quorlite.query.rebuild.rebuilder import Rebuilder
from quorlite.query.schema.databases import Databases
from quorlite.query.schema.model import Schema
from quorlite.query.scratch.caches import RecentlyUsed
from quorlite.query.scratch.database import ScratchPool
from quorlite.query.write.sequences import Sequences


@dataclass(frozen=True)
class Services:
    """Holds what all of a node's statements share."""

    pool: ScratchPool
    planner_context: PlannerContext
    sequences: Sequences
    compiled: RecentlyUsed[tuple[Schema, Statement, Rules], CompiledStatement]
    searches: RecentlyUsed[tuple[Schema, Statement, Rules], Searches]
    resolved: RecentlyUsed[tuple[Databases, Statement], Resolved]
    random: Random
    rebuilder: Rebuilder
    own_file: OwnFile
