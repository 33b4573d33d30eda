"""A terse client for simulated clusters, and the decorator that runs a scenario in one."""

import asyncio
import functools
import inspect
import json
from itertools import count
from urllib.parse import quote, urlencode

from hypothesis import settings

from quorlite.chaos.inspection import settled, stored_rows
from quorlite.chaos.simulation import Simulation
from quorlite.protocol.catalog import KV
from quorlite.protocol.errors import NotFound

MISSING = "<missing>"


def get(key, **options):
    return {"op": "get", "key": key, **options}


def put(key, value):
    return {"op": "put", "key": key, "value": value}


def add(key, by, **bounds):
    return {"op": "add", "key": key, "by": by, **bounds}


def delete(key):
    return {"op": "delete", "key": key}


def check(key, version):
    return {"op": "check", "key": key, "version": version}


def scan(prefix="", **options):
    return {"op": "scan", "prefix": prefix, **options}


def sql(text, params=None, **options):
    return {"op": "sql", "sql": text, "params": params, **options}


def keys_of(result):
    return [item["key"] for item in result["items"]]


class Via:
    """Requests through one node."""

    def __init__(self, sim, name):
        self.request = functools.partial(sim.request, name)

    async def post(self, path, key=None, **body):
        return await self.request("POST", path, json.dumps(body).encode(), key)

    async def entry(self, key, options=""):
        return await self.request("GET", f"/v1/kv/{quote(key, safe='')}{options}")

    async def get(self, key, options=""):
        try:
            return (await self.entry(key, options))["value"]
        except NotFound:
            return MISSING

    async def put(self, key, value, options="", idempotency_key=None):
        target = f"/v1/kv/{quote(key, safe='')}{options}"
        body = json.dumps(value).encode()
        return (await self.request("PUT", target, body, idempotency_key))["version"]

    async def delete(self, key, options=""):
        return await self.request("DELETE", f"/v1/kv/{quote(key, safe='')}{options}")

    async def page(self, **options):
        return await self.request("GET", "/v1/kv?" + urlencode(options))

    async def atomic(self, *ops, key=None):
        return await self.post("/v1/atomic", key, ops=ops)

    async def values(self, *keys):
        """Several keys from one snapshot."""
        return [result["value"] for result in (await self.atomic(*map(get, keys)))["results"]]

    async def sql(self, text, params=None, key=None, **options):
        return await self.post("/v1/sql", key, sql=text, params=params, **options)

    async def rows(self, text, params=None, **options):
        return (await self.sql(text, params, **options))["rows"]

    async def script(self, *statements):
        return [await self.sql(text) for text in statements]

    async def begin(self, *ops, **options):
        begun = await self.post("/v1/txns", ops=ops, **options)
        return Txn(self, begun["txn"], begun["results"])


class Txn:
    def __init__(self, via, token, results):
        self.via, self.token, self.results = via, token, results

    async def run(self, *ops):
        return (await self.via.post(f"/v1/txns/{self.token}", ops=ops))["results"]

    async def get(self, key):
        return (await self.run(get(key)))[0]["value"]

    async def sql(self, text, params=None, **options):
        return (await self.run(sql(text, params, **options)))[0]

    async def rows(self, text, params=None, **options):
        return (await self.sql(text, params, **options))["rows"]

    async def commit(self, *ops, key=None, via=None):
        return await (via or self.via).post(f"/v1/txns/{self.token}/commit", key, ops=ops)

    async def rollback(self):
        return await self.via.post(f"/v1/txns/{self.token}/rollback")


class Cluster(Simulation):
    def __getitem__(self, name):
        return Via(self, name)

    def item(self, key):
        return self.node(next(iter(self.processes))).membership.catalog.item(KV, key.encode())

    def key_on(self, *replicas, prefix="k"):
        """A key whose shard has these replicas, in this order."""
        shards = self.node(next(iter(self.processes))).membership.catalog.shards
        names = (f"{prefix}{number}" for number in count())
        return next(key for key in names if shards[self.item(key).shard] == replicas)

    def stored(self, name, key):
        return stored_rows(self, name).get(self.item(key))

    def count(self, name, table):
        self.node(name).replica.store.flush()
        return self.node(name).database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]

    def hold(self, kind, source=None, target=None):
        return self.network.hold(
            lambda sender, receiver, message: (
                isinstance(message, kind)
                and source in (None, sender)
                and target in (None, receiver)
            )
        )

    async def restart(self, *names):
        self.start(*names)
        await self.healthy()

    async def settled(self):
        await settled(self)


async def restore(via, *statements):
    """Run statements as a restore does, which stores rows whatever constraints they break."""
    ops = [sql(each) if isinstance(each, str) else each for each in statements]
    await via.post("/v1/restore/rows", ops=ops)


async def backed_up(via, table):
    """The first page of a table's rows, as a backup is given them."""
    version = (await via.sql("SELECT 1"))["version"]
    return (await via.request("GET", f"/v1/backup/rows?version={version}&table={table}"))["rows"]


async def ask(sim, source, target, request):
    """Send a message as one node would to another, and return the answer."""
    answers = []
    link = sim.node(source).peers.links[target]
    sim.processes[source].loop.call_soon(link.call, request, answers.append)
    await sim.until(lambda: answers)
    return answers[0]


async def problems(via):
    return (await via.request("GET", "/v1/status"))["problems"]


async def still_waiting(work, seconds=0.2):
    """Start the work, and show that it does not finish by itself."""
    task = asyncio.ensure_future(work)
    await asyncio.sleep(seconds)
    assert not task.done()
    return task


async def contend(sim, key):
    """Have n2 lose at a key, so that it forwards the next transactions to n1."""
    txn = await sim["n3"].begin(get(key, for_update=True))
    lost = await still_waiting(sim["n2"].atomic(add(key, 0)), 0.02)
    await txn.rollback()
    await lost


def simulated(**options):
    """Run an async test, whose first argument is the cluster, in virtual time."""

    def decorate(scenario):
        @functools.wraps(scenario)
        def test(**arguments):
            with Cluster(**options) as sim:
                sim.run(scenario(sim, **arguments))

        parameters = list(inspect.signature(scenario).parameters.values())[1:]
        test.__signature__ = inspect.Signature(parameters)
        del test.__wrapped__
        return test

    return decorate


seeded = settings(max_examples=150, deadline=None, derandomize=True, database=None)
