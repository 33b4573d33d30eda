"""Puts and linearizable gets of single keys that exist, from many connections."""

import random
from collections.abc import Mapping, Sequence

import wrk
from measures import Figures, Row, Trial, WrongAnswer
from systems import VALUE_OPENING, System, beside_etcd, require_stored, value_of

PUTS = Row("puts, 64 connections", "/s", at_least=1.5)
# That is what a few minutes of those puts leave in the history.
EARLIER_OVERWRITES = 500_000
LATER_PUTS = Row(f"the same after {EARLIER_OVERWRITES:,} overwrites", "/s")
GETS = Row("gets, 64 connections", "/s", at_least=3)


def key_of(number: int) -> str:
    return f"key{number:07}"


KEYS = [key_of(number) for number in range(10_000)]


def overwrite(system: System, keys: Sequence[str], label: str, seconds: int) -> wrk.Load:
    requests = [system.put(key, value_of(key, label)) for key in random.sample(keys, len(keys))]
    return wrk.drive(system, requests, system.acknowledgement, seconds)


def read(system: System, keys: Sequence[str], seconds: int) -> wrk.Load:
    requests = [system.get(key) for key in random.sample(keys, len(keys))]
    return wrk.drive(system, requests, system.on_the_wire(VALUE_OPENING), seconds)


def require_overwritten(stored: Mapping[str, str], label: str, load: wrk.Load) -> None:
    found = sum(value == value_of(key, label) for key, value in stored.items())
    if found < load.distinct:
        raise WrongAnswer(f"puts to {load.distinct} keys were acknowledged, and {found} hold them")


def puts(system: System, trial: Trial, row: Row = PUTS, overwrites: int = 0) -> Figures:
    for _ in range(1 + overwrites // len(KEYS)):
        system.load({key: value_of(key, "old") for key in KEYS})
    load = overwrite(system, KEYS, "new", trial.seconds)
    require_overwritten(system.read_all("key"), "new", load)
    trial.cpu_microseconds[row] = load.cpu_microseconds
    return {row: load.rate}


def later_puts(system: System, trial: Trial) -> Figures:
    return puts(system, trial, LATER_PUTS, EARLIER_OVERWRITES)


def gets(system: System, trial: Trial) -> Figures:
    items = {key: value_of(key, "old") for key in KEYS}
    system.load(items)
    require_stored(system, "key", items)
    load = read(system, KEYS, trial.seconds)
    trial.cpu_microseconds[GETS] = load.cpu_microseconds
    return {GETS: load.rate}


MEASURES = [
    beside_etcd("puts", [PUTS], puts, ["wrk"]),
    beside_etcd("later-puts", [LATER_PUTS], later_puts, ["wrk"]),
    beside_etcd("gets", [GETS], gets, ["wrk"]),
]
