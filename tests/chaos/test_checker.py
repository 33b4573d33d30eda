"""The checker, against a search of every serial order, and on the classic anomalies."""

import os
import re
from collections import Counter
from itertools import count
from random import Random

import checker as benchmark
import pytest
from msgspec.structs import replace

from quorlite.chaos.check.checker import Violation, check
from quorlite.chaos.check.history import Append, Read, ReadList, Transaction, Write, load, save

HISTORIES = int(os.environ.get("QUORLITE_HISTORIES", "2000"))


def state_after(txn, state, version):
    """None if the transaction could not have run there. A register is (value, version)."""
    before, state, own = state, dict(state), set()
    for step in txn.steps:
        match step:
            case Append(key, element):
                state[key] = (*state.get(key, ()), element)
            case ReadList(key, elements) if elements != state.get(key, ()):
                return None
            case Write(key, value, told):
                if told not in (None, version):
                    return None
                if not txn.validated and key not in own and version <= state.get(key, (None, 0))[1]:
                    return None
                state[key] = (value, version)
                own.add(key)
            case Read(key, value, _) if key in own:
                if value != state[key][0]:
                    return None
            case Read(key, value, seen) if (value, seen) != state.get(key, (None, 0)):
                return None
    return before if txn.validated else state


def writers_seen(history):
    """Give the versions at which each writer was read, or None if a read was never committed."""
    writers = {(s.key, written(s)): txn for txn in history for s in txn.steps if written(s)}
    seen = {}
    for txn in history:
        for place, step in enumerate(txn.steps):
            own = [written(s) for s in txn.steps[:place] if s.key == step.key]
            values = {ReadList: getattr(step, "elements", ()), Read: [getattr(step, "value", None)]}
            for value in values.get(type(step), ()):
                if value is None or value in own:
                    continue
                writer = writers.get((step.key, value))
                if not writer or writer.outcome == "failed":
                    return None
                if txn.outcome == "failed" and writer.began > txn.ended:
                    return None
                versions = seen.setdefault(writer.id, set())
                if isinstance(step, Read):
                    *_, last = (s for s in writer.steps if s.key == step.key and written(s))
                    if last.value != value:
                        return None
                    versions.add(step.version)
    return seen


def written(step):
    return step.element if isinstance(step, Append) else isinstance(step, Write) and step.value


def some_order_fits(history):
    """Try every order, with every choice of the unknown outcomes and of their versions."""
    seen = writers_seen(history)
    if seen is None or any(len(versions) > 1 for versions in seen.values()):
        return False

    def versions(txn):
        told = {step.version for step in txn.steps if isinstance(step, Write) and step.version}
        return seen.get(txn.id) or told or range(1, 2 * len(history) + 3)

    def search(left, state):
        answered = [txn.ended for txn in left if txn.outcome != "unknown"]
        return not (answered or any(txn.id in seen for txn in left)) or any(
            search([other for other in left if other is not txn], after)
            for txn in left
            if all(txn.began <= ended for ended in answered)
            for version in (versions(txn) if Write in map(type, txn.steps) else [0])
            if (after := state_after(txn, state, version)) is not None
        )

    return search([txn for txn in history if txn.outcome != "failed" or txn.validated], {})


def generated(random, kinds):
    """What a database would show that now and then breaks a promise. Times often tie."""
    numbers, states, history = count(1), [{}], []
    for turn in range(1, random.randint(2, 6) + 1):
        is_list = random.choice(kinds) == "list"
        outcome = random.choice(["committed"] * 4 + ["failed", "unknown", "unknown"])
        version = 2 * turn if random.random() < 0.95 else random.randint(1, 2 * turn)
        state, own, steps = dict(states[-1]), set(), []
        snapshot = random.choice(states) if random.random() < 0.2 else states[-1]
        for _ in range(random.randint(1, 4)):
            key = random.choice("ab" if is_list else "xy")
            source = state if key in own else snapshot
            if random.random() < 0.1:
                source = random.choice(states)
            if random.random() < 0.5:
                steps.append(
                    ReadList(key, garbled(random, source.get(key, ())))
                    if is_list
                    else Read(key, *source.get(key, (None, 0)))
                )
                if not is_list and random.random() < 0.03:
                    steps[-1] = replace(steps[-1], **{random.choice(["value", "version"]): turn})
                continue
            own.add(key)
            number = next(numbers)
            state[key] = (*state.get(key, ()), number) if is_list else (number, version)
            told = version if outcome == "committed" else None
            steps.append(Append(key, number) if is_list else Write(key, number, told))
        if random.random() < {"committed": 0.95, "unknown": 0.6, "failed": 0.1}[outcome]:
            states.append(state)
        began, ended = turn - random.randint(-1, 3), turn + random.randint(-1, 3)
        history.append(Transaction(turn, min(began, ended), max(began, ended), outcome, steps))
        history[-1].validated = outcome == "failed" and random.random() < 0.5
    random.shuffle(history)
    return history


def garbled(random, elements):
    if random.random() > 0.05:
        return elements
    others = [elements[::-1], elements[1:], elements[:-1], elements * 2]
    return random.choice([*others, (*elements, random.randint(1, 9))])


def verdict(history):
    try:
        check(history)
    except Violation as violation:
        return str(violation)
    return None


@pytest.mark.parametrize(
    "kinds",
    [["list"], pytest.param(["register"], marks=pytest.mark.long), ["list", "register"]],
    ids="+".join,
)
def test_it_agrees_with_brute_force(kinds):
    counts = Counter()
    for seed in range(HISTORIES):
        history = generated(Random(seed), kinds)
        found = verdict(history)
        assert (found is None) == some_order_fits(history), (seed, found, history)
        counts["valid" if found is None else "cycle" if "No order" in found else "other"] += 1
    assert counts["valid"] > HISTORIES / 4
    assert min(counts["cycle"], counts["other"]) > HISTORIES / 30


def txn(number, *steps, during=(0, 9), outcome="committed"):
    return Transaction(number, *during, outcome, list(steps))


def validated(number, *steps, during=(0, 9)):
    return Transaction(number, *during, "failed", list(steps), error="check_failed", validated=True)


def cycle_in(history):
    return [int(number) for number in re.findall(r"T(\d+) comes before", verdict(history))]


ANOMALIES = {
    "dirty write": [
        txn(1, Write("x", 1, 5), Append("a", 1)),
        txn(2, Write("x", 2, 6), Append("a", 2)),
        txn(0, ReadList("a", (2, 1))),
    ],
    "circular information flow": [
        txn(1, Append("a", 1), ReadList("b", (2,))),
        txn(2, Append("b", 2), ReadList("a", (1,))),
    ],
    "lost update": [
        txn(1, ReadList("a", ()), Append("a", 1)),
        txn(2, ReadList("a", ()), Append("a", 2)),
    ],
    "write skew": [
        txn(1, ReadList("a", ()), Append("b", 1)),
        txn(2, ReadList("b", ()), Append("a", 2)),
    ],
    "stale read": [
        txn(1, Write("x", 1, 5), during=(0, 1)),
        txn(2, Read("x", None, 0), during=(2, 3)),
    ],
    "half of an unknown write": [
        txn(1, Write("x", 1), Write("y", 1), outcome="unknown"),
        txn(2, Read("x", 1, 5), Read("y", None, 0)),
    ],
    "long fork": [
        txn(1, Append("a", 1)),
        txn(2, ReadList("a", (1,)), ReadList("b", ())),
        txn(3, Append("b", 2)),
        txn(4, ReadList("a", ()), ReadList("b", (2,))),
    ],
}


@pytest.mark.parametrize("name", ANOMALIES)
def test_an_anomaly_is_explained_by_its_own_transactions(name):
    bystanders = [txn(10 + n, Append("other", n), during=(n / 9, n / 9)) for n in range(50)]
    culprits = [culprit.id for culprit in ANOMALIES[name] if culprit.id]
    assert sorted(cycle_in(bystanders + ANOMALIES[name])) == culprits


@pytest.mark.parametrize("outcome", ["failed", "unknown"])
@pytest.mark.parametrize(
    ("others", "read", "named"),
    [
        ([], Read("x", 1, 5), "Nobody wrote"),
        ([txn(1, Write("x", 1), outcome="failed")], Read("x", 1, 5), "A failed transaction's"),
        ([validated(1, Append("a", 1))], ReadList("a", (1,)), "A failed transaction's"),
        ([txn(1, Write("x", 1, 5), Write("x", 2, 5))], Read("x", 1, 5), "part of a transaction"),
        ([txn(1, Write("x", 1, 5))], Read("x", 1, 6), "two versions"),
        (
            [
                txn(1, ReadList("a", ()), Append("a", 1), outcome="unknown"),
                txn(2, ReadList("a", ()), Append("a", 2)),
            ],
            ReadList("a", (1,)),
            "No order fits",
        ),
    ],
)
def test_no_transaction_may_read_what_was_never_committed(others, read, named, outcome):
    assert verdict(others) is None
    assert named in verdict([*others, txn(9, read, outcome=outcome)])


@pytest.mark.parametrize(
    "reads",
    [[Read("x", None, 0)], [Read("x", 1, 5), Read("y", None, 0)]],
    ids=["stale", "fractured"],
)
def test_only_an_error_drawn_from_reads_promises_that_they_were_valid(reads):
    writer = txn(1, Write("x", 1, 5), Write("y", 1, 5), during=(0, 1))
    assert verdict([writer, txn(2, *reads, during=(2, 3), outcome="failed")]) is None
    assert sorted(cycle_in([writer, validated(2, *reads, during=(2, 3))])) == [1, 2]


def test_a_failed_transaction_may_not_read_from_one_that_began_after_it_ended():
    reader = txn(2, ReadList("a", (1,)), outcome="failed")
    assert "before it was written" in verdict([txn(1, Append("a", 1), during=(10, 11)), reader])


def test_a_failed_transaction_may_read_its_own_writes():
    steps = Append("a", 1), ReadList("a", (1,))
    assert verdict([txn(1, *steps, outcome="failed")]) is None
    assert verdict([validated(1, *steps), txn(2, ReadList("a", ()), during=(10, 11))]) is None


def test_a_value_never_has_version_0():
    history = [txn(1, Write("x", 1), outcome="unknown"), txn(2, Read("x", 1, 0))]
    assert "version 0" in verdict(history)


@pytest.mark.parametrize("seed", range(3))
def test_a_stale_read_in_a_long_history_gives_a_cycle_of_two(seed):
    history = benchmark.valid_history(2000, Random(seed))
    assert verdict(history) is None
    stale = benchmark.stale_read(history)
    cycle = cycle_in([*history, stale])
    assert len(cycle) == 2
    assert stale.id in cycle


@pytest.mark.parametrize(
    ("history", "named"),
    [
        ([txn(1, Append("a", 1)), txn(2, Append("a", 1))], "twice"),
        ([txn(1, Write("a", 1, 5)), txn(2, ReadList("a", ()))], "a list and a register"),
        ([txn(1, during=(2, 1))], "ends before"),
        ([txn(1, Write("x", 1))], "version"),
    ],
)
def test_what_cannot_be_judged_gets_no_verdict(history, named):
    with pytest.raises(ValueError, match=named):
        check(history)


def test_a_saved_history_is_loaded_whole_or_refused(tmp_path):
    path, history = tmp_path / "history.jsonl", ANOMALIES["dirty write"]
    save(history, path)
    text = path.read_text()
    path.write_text(text + "\n", "utf-8-sig", newline="\r\n")
    assert load(path) == history
    for damaged, named in [
        (text[:-9], "line 3"),
        (text.replace("5]", "5,5]"), "line 1"),
        ("", "no"),
    ]:
        path.write_text(damaged)
        with pytest.raises(ValueError, match=named):
            load(path)


@pytest.mark.parametrize(
    ("ending", "seen", "valid"),
    [(":ok", "[7]", True), (":ok", "nil", False), (":fail", "[7]", False), (":info", "nil", True)],
)
def test_a_jepsen_history(ending, seen, valid):
    text = f"""
        {{:process 0 :type :invoke :value [[:append 1 7]]}}
        {{:process :nemesis :type :info :value :partition}}
        {{:process 0 :type {ending} :value [[:append 1 7]]}}
        {{:process 1 :type :invoke :value [[:r 1 nil]]}} ; a comment
        {{:process 2 :type :invoke :value [[:r 1 nil] [:append 2 8]]}}
        {{:process 1 :type :ok :value [[:r 1 {seen}] [:r 2 [8]]]}}
    """
    assert (verdict(benchmark.from_edn(text)) is None) == valid
