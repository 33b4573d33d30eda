"""Runs a plan's steps on the replicas.

Steps whose inputs are ready go out together, in one message to each node.
"""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection

from quorlite.coordinator.cluster import Cluster
from quorlite.protocol.fragments import Fragment, FragmentInput, Report, Routing
from quorlite.protocol.messages import AskSpooled, EndQuery, Ran, RunFragments, Spooled
from quorlite.query.execute.transfer import TrafficMeter
from quorlite.query.parse.parameters import Parameters
from quorlite.query.planner.plan import Step

_PARAMETER = re.compile(r":p(\d{1,6})")
# A query has its nodes asked how far they are, so often within its time limit.
POLLS = 8


class FragmentFailed(Exception):
    """SQLite refused a fragment, perhaps over a row that the whole statement would never reach."""

    def __init__(self, ran: Ran) -> None:
        super().__init__(ran.error)
        self.malformed, self.lacks_room = ran.malformed, ran.lacks_room


class StepExecutor:
    """Makes one attempt at running some steps, as of one version.

    `run` and `output` raise `SiteLost` if a node fails. The caller must always call `end`.
    """

    def __init__(
        self,
        cluster: Cluster,
        at: int,
        parameters: Parameters,
        on_writes: Callable[[str, int, int], None],
    ) -> None:
        self.meter = TrafficMeter(cluster.peers)
        self._cluster = cluster
        self._at = at
        self._parameters = parameters
        self._on_writes = on_writes
        self._id = next(cluster.txn_ids)
        self._numbers: dict[Step, int] = {}
        self._finals: Collection[Step] = ()
        self._reports: dict[tuple[Step, str], Report] = {}
        self._opened: dict[str, None] = {}
        self._follower: asyncio.TimerHandle | asyncio.Task[None] | None = None

    async def run(self, steps: list[Step], finals: Collection[Step]) -> None:
        """Run each step after its inputs. `finals` are those whose output this node will read."""
        self._numbers = {step: number for number, step in enumerate(steps)}
        self._finals = finals
        depths: dict[Step, int] = {}
        waves: dict[int, dict[str, list[Step]]] = {}
        for step in steps:
            depths[step] = 1 + max((depths[given] for given in step.inputs), default=0)
            for site in step.reads:
                waves.setdefault(depths[step], {}).setdefault(site, []).append(step)
        for _, wave in sorted(waves.items()):
            self.meter.rounds += 1
            await asyncio.gather(*[self._run_at(site, here) for site, here in wave.items()])

    async def output(self, step: Step) -> AsyncIterator[bytes]:
        """Yield the chunks of a final step's output, from each node that ran it."""
        for site in step.reads:
            report = self._reports.pop((step, site))
            if report.first_chunk:
                yield report.first_chunk
            if report.more_chunks:
                before, first = self.meter.bytes, int(report.first_chunk is not None)
                async for chunk in self.meter.pull(site, self._id, self._numbers[step], 0, first):
                    yield chunk
                step.bytes += self.meter.bytes - before

    def follow(self, on_output: Callable[[int], None]) -> None:
        """Report the bytes that the nodes add to their output, now and then until `end`."""

        async def poll() -> None:
            known: Counter[str] = Counter()
            while True:
                for site in list(self._opened):
                    answer = await self._cluster.peers.ask(site, AskSpooled(self._id))
                    if isinstance(answer, Spooled) and answer.size > known[site]:
                        on_output(answer.size - known[site])
                        known[site] = answer.size
                await asyncio.sleep(seconds)

        def start() -> None:
            self._follower = supervisor.spawn(poll())

        supervisor = self._cluster.supervisor
        seconds = self._cluster.limits.statement_seconds / POLLS
        # Most queries end before this, and pay for a timer and no more.
        self._follower = supervisor.later(seconds, start)

    def end(self) -> None:
        """Tell the nodes that they may free what they hold for this query."""
        if self._follower:
            self._follower.cancel()
        notice = EndQuery(self._id)
        self._cluster.peers.tell(self._opened, notice)
        for site in self._opened:
            self.meter.count(site, notice)

    async def _run_at(self, site: str, steps: list[Step]) -> None:
        shards: dict[int, list[int]] | None = None
        if site not in self._opened:
            self._opened[site] = None
            shards = {}
            for read in (read for step in self._numbers for read in step.reads.get(site, ())):
                shards[read.table] = sorted({*shards.get(read.table, ()), *read.shards})
        known = len(self._parameters.values)
        mentioned = {int(place) for step in steps for place in _PARAMETER.findall(step.sql)}
        parameters = self._parameters.named_by_place({p for p in mentioned if 0 < p <= known})
        fragments = [self._fragment(step, site) for step in steps]
        ran = await self.meter.ask(
            site, RunFragments(self._id, self._at, shards, parameters, fragments)
        )
        if ran.error:
            raise FragmentFailed(ran)
        for step, report in zip(steps, ran.reports, strict=True):
            self._reports[step, site] = report
            step.rows += report.rows
            step.seconds = max(step.seconds, report.micros / 1e6)
            if site != self._cluster.peers.name:
                step.bytes += len(report.first_chunk or b"") + sum(
                    map(len, step.keys.get(site, ()))
                )
            for given, size in zip(step.inputs, report.pulled, strict=True):
                given.bytes += size
                self.meter.bytes += size
            for read, writes in zip(step.reads[site], report.writes, strict=True):
                self._on_writes(site, read.table, writes)

    def _fragment(self, step: Step, site: str) -> Fragment:
        routing = None
        if by := step.partitioning:
            receivers = sorted(set(by.sites))
            routing = Routing(by.column, by.collation, tuple(map(receivers.index, by.sites)))
        inputs = tuple(
            FragmentInput(
                self._numbers[given],
                sorted(set(given.partitioning.sites)).index(site) if given.partitioning else 0,
                tuple(given.reads),
                given.form,
                given.columns,
                given.index,
            )
            for given in step.inputs
        )
        return Fragment(
            self._numbers[step],
            step.sql,
            step.reads[site],
            step in self._finals,
            inputs,
            step.form,
            step.collation,
            step.bits_per_key,
            routing,
            step.keys.get(site, ()),
        )
