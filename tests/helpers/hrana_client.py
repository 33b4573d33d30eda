"""A terse Hrana client for simulated clusters."""

import json

CLOSE, AUTOCOMMIT = {"type": "close"}, {"type": "get_autocommit"}


class Failed(Exception):
    """The message is the error's code, and then its own message."""


def integer(number):
    return {"type": "integer", "value": str(number)}


def stmt(sql, **fields):
    return sql | fields if isinstance(sql, dict) else {"sql": sql, **fields}


def execute(sql, **fields):
    return {"type": "execute", "stmt": stmt(sql, **fields)}


def ok(step):
    return {"type": "ok", "step": step}


def negated(condition):
    return {"type": "not", "cond": condition}


def batch(*steps):
    """A step is a statement, or a pair of a condition and a statement."""
    pairs = [step if isinstance(step, tuple) else (None, step) for step in steps]
    steps = [{"condition": condition, "stmt": stmt(sql)} for condition, sql in pairs]
    return {"type": "batch", "batch": {"steps": steps}}


def whole(*statements, begin="BEGIN IMMEDIATE"):
    """The batch that `client.batch()` sends."""
    chained = [(ok(before), sql) for before, sql in enumerate([*statements, "COMMIT"])]
    return batch(begin, *chained, (negated(ok(len(chained))), "ROLLBACK"))


def plain_rows(result):
    def plain(value):
        return int(value["value"]) if value["type"] == "integer" else value.get("value")

    return [[plain(value) for value in row] for row in result["rows"]]


def codes(result):
    """Each step of a batch as "ok", its error's code, or None if it was skipped."""
    steps = zip(result["step_results"], result["step_errors"], strict=True)
    return [error["code"] if error else done and "ok" for done, error in steps]


class Stream:
    def __init__(self, via):
        self.via, self.baton = via, None

    async def pipeline(self, *requests):
        answer = await self.via.post("/v3/pipeline", baton=self.baton, requests=requests)
        self.baton = answer["baton"]
        return answer["results"]

    async def ask(self, request):
        [result] = await self.pipeline(request)
        if result["type"] == "error":
            raise Failed("{code}: {message}".format(**result["error"]))
        return result["response"].get("result", result["response"])

    async def run(self, *statements):
        """Run statements in a request each, and give the rows of the last."""
        return [plain_rows(await self.ask(execute(sql))) for sql in statements][-1]

    async def is_autocommit(self):
        return (await self.ask(AUTOCOMMIT))["is_autocommit"]

    async def cursor(self, request):
        text = await self.via.post("/v3/cursor", baton=self.baton, batch=request["batch"])
        head, *entries = map(json.loads, text.splitlines())
        self.baton = head["baton"]
        return entries


def add(account, by):
    return f"UPDATE accounts SET balance = balance + {by} WHERE id = {account}"


async def with_accounts(via):
    """Make two accounts with 100 in each, and give a stream."""
    await via.script(
        "CREATE TABLE accounts (id INTEGER PRIMARY KEY, balance INT CHECK (balance >= 0))",
        "INSERT INTO accounts VALUES (1, 100), (2, 100)",
    )
    return Stream(via)


async def balances(via):
    return [balance for [balance] in await via.rows("SELECT balance FROM accounts ORDER BY id")]
