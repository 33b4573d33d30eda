"""The whole API against a dict, through any node, with one node at a time crashing."""

import asyncio
from itertools import count

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from quorlite.protocol.errors import BadRequest, CheckFailed, NotFound, SnapshotTooOld
from support import Cluster

PENDING = 1
keys = st.sampled_from(["a", "a\0", "a/b", "ab", "b", "é", "\uffff", "😀"])
values = st.integers(-9, 9) | st.sampled_from([None, "text", [1, {"x": 2.5}], 2**70])
vias = st.integers(0, 3)
ranges = st.fixed_dictionaries(
    {},
    optional={
        "prefix": st.sampled_from(["", "a", "a/", "é"]),
        "start": keys,
        "end": keys,
        "limit": st.integers(1, 3),
        "reverse": st.booleans(),
    },
)


def op(name, optional=None, **fields):
    return st.fixed_dictionaries({"op": st.just(name), **fields}, optional=optional)


scans = ranges.map(lambda options: {"op": "scan", **options})
reads = op("get", key=keys) | scans
operations = st.one_of(
    reads,
    op("get", key=keys, for_update=st.just(True)),
    op("put", key=keys, value=values),
    op("delete", key=keys),
    # `version` says whether to expect the key's present version, or to expect it absent.
    op("check", key=keys, version=st.booleans()),
    op("add", {"min": st.just(-9), "max": st.just(9)}, key=keys, by=st.integers(-9, 9)),
    ranges.map(lambda options: {"op": "delete_range", **options}),
)
programs = st.lists(operations, max_size=5)


def entry(state, key):
    value, version = state.get(key, (None, 0))
    return {"key": key, "value": value, "version": version}


def in_range(state, prefix="", start="", end=None, limit=None, reverse=False, op=None):
    # Code point order is the order of UTF-8 bytes.
    found = [k for k in state if k.startswith(prefix) and k >= start and (not end or k < end)]
    return sorted(found, reverse=reverse)[:limit]


def evaluate(state, operation):
    kind, key = operation["op"], operation.get("key")
    if kind == "get":
        return entry(state, key)
    if kind == "scan":
        return {"items": [entry(state, key) for key in in_range(state, **operation)]}
    if kind == "delete_range":
        return {"deleted": len([state.pop(key) for key in in_range(state, **operation)])}
    if kind == "delete":
        return {"deleted": state.pop(key, None) is not None}
    if kind == "check":
        if entry(state, key)["version"] != operation["version"]:
            raise CheckFailed("")
        return {}
    if kind == "put":
        state[key] = (operation["value"], PENDING)
        return {}
    before, _ = state.get(key, (0, 0))
    if type(before) is not int:
        raise BadRequest("")
    total = before + operation["by"]
    if not operation.get("min", total) <= total <= operation.get("max", total):
        raise CheckFailed("")
    state[key] = (total, PENDING)
    return {"value": total}


def committed_at(version, results):
    for result in results:
        for item in result.get("items", [result]):
            if item.get("version") == PENDING:
                item["version"] = version
    return results


class ApiAgainstDict(RuleBasedStateMachine):
    sim = None

    @initialize(shape=st.sampled_from([(1, 1), (2, 1), (3, 3), (4, 3), (5, 5)]))
    def start(self, shape):
        self.sim = Cluster(*shape, history_seconds=2).__enter__()
        self.state, self.version = {}, 0
        self.snapshots, self.repeatable = [], []
        self.request_keys = map(str, count())

    def teardown(self):
        if self.sim:
            self.sim.run(self.sim.settled())
            self.sim.__exit__(None, None, None)

    def via(self, number):
        running = sorted(self.sim.processes)
        return self.sim[running[number % len(running)]]

    def with_versions(self, ops):
        current = {key: version for key, (_, version) in self.state.items()}
        return [
            {**o, "version": current.get(o["key"], 0) * o["version"]} if o["op"] == "check" else o
            for o in ops
        ]

    def expect(self, draft, ops, request):
        """Run the request, and give its answer with the model's results; None if both fail."""
        try:
            results = [evaluate(draft, operation) for operation in ops]
        except (CheckFailed, BadRequest) as error:
            with pytest.raises(type(error)):
                self.sim.run(request)
            return None
        return self.sim.run(request), results

    def commit(self, draft, version):
        if draft != self.state:
            assert version > self.version
            self.version = version
        self.state = {k: (v, version if at == PENDING else at) for k, (v, at) in draft.items()}

    @rule(via=vias, key=keys)
    def get(self, via, key):
        if key in self.state:
            assert self.sim.run(self.via(via).entry(key)) == entry(self.state, key)
        else:
            with pytest.raises(NotFound):
                self.sim.run(self.via(via).entry(key))

    @rule(
        via=vias, write=op("put", key=keys, value=values) | op("delete", key=keys), data=st.data()
    )
    def write_one_key(self, via, write, data):
        key, draft = write["key"], dict(self.state)
        checks = data.draw(
            st.lists(op("check", key=st.just(key), version=st.booleans()), max_size=1)
        )
        checks = self.with_versions(checks)
        options = "".join(f"?if_version={check['version']}" for check in checks)
        if write["op"] == "put":
            request = self.via(via).put(key, write["value"], options)
        else:
            request = self.via(via).delete(key, options)
        if outcome := self.expect(draft, [*checks, write], request):
            answer, results = outcome
            answer = answer if isinstance(answer, dict) else {"version": answer}
            self.commit(draft, answer.pop("version"))
            assert answer == results[-1]

    @rule(via=vias, ops=programs, keyed=st.booleans())
    def atomic(self, via, ops, keyed):
        ops, draft = self.with_versions(ops), dict(self.state)
        key = next(self.request_keys) if keyed else None
        if outcome := self.expect(draft, ops, self.via(via).atomic(*ops, key=key)):
            answer, results = outcome
            assert answer["results"] == committed_at(answer["version"], results)
            if key and draft != self.state:
                self.repeatable.append((ops, key, answer))
            self.commit(draft, answer["version"])

    @precondition(lambda self: self.repeatable)
    @rule(via=vias)
    def repeat(self, via):
        ops, key, answer = self.repeatable.pop(0)
        assert self.sim.run(self.via(via).atomic(*ops, key=key)) == answer

    @rule(via=vias, steps=st.lists(programs, max_size=3), last=st.none() | programs)
    def interactive(self, via, steps, last):
        txn, draft = self.sim.run(self.via(via).begin()), dict(self.state)
        for ops in map(self.with_versions, steps):
            if not (outcome := self.expect(draft, ops, txn.run(*ops))):
                return
            assert outcome[0] == outcome[1]
        if last is None:
            assert self.sim.run(txn.rollback()) == {}
            return
        ops = self.with_versions(last)
        if outcome := self.expect(draft, ops, txn.commit(*ops)):
            answer, results = outcome
            assert answer["results"] == committed_at(answer["version"], results)
            self.commit(draft, answer["version"])

    @rule(via=vias, options=ranges, meanwhile=programs)
    def page_through(self, via, options, meanwhile):
        expected = [entry(self.state, k) for k in in_range(self.state, **options | {"limit": None})]
        pages = [self.sim.run(self.via(via).page(**options))]
        self.atomic(via, meanwhile, keyed=False)
        while cursor := pages[-1]["cursor"]:
            pages.append(self.sim.run(self.via(len(pages)).page(**options, cursor=cursor)))
            assert pages[-1]["items"]
        assert [item for page in pages for item in page["items"]] == expected
        assert len({page["version"] for page in pages}) == 1

    @rule()
    def take_snapshot(self):
        txn = self.sim.run(self.sim["n1"].begin(read_only=True))
        self.snapshots.append((txn, self.state, self.sim.scheduler.now))

    @precondition(lambda self: self.snapshots)
    @rule(ops=st.lists(reads, min_size=1, max_size=4))
    def read_snapshot(self, ops):
        txn, state, taken = self.snapshots.pop(0)
        try:
            assert self.sim.run(txn.commit(*ops))["results"] == [evaluate(state, o) for o in ops]
        except SnapshotTooOld:
            assert self.sim.scheduler.now - taken >= 2

    @precondition(lambda self: self.sim.config.replicas > 1)
    @rule(victim=st.sampled_from(["n2", "n3"]))
    def crash_another(self, victim):
        self.sim.run(self.sim.restart(*(set(self.sim.names) - self.sim.processes.keys())))
        self.sim.crash(victim)

    @rule()
    def let_collection_run(self):
        self.sim.run(asyncio.sleep(0.8))


ApiAgainstDict.TestCase.settings = settings(
    max_examples=40, stateful_step_count=30, deadline=None, derandomize=True, database=None
)
TestApiAgainstDict = pytest.mark.long(ApiAgainstDict.TestCase)
