"""The skeleton's storage. One of the three replicas, the home, also keeps locks and runs SQL."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import apsw
import msgspec

APPLIED_AT_ONCE, RECORDED_BYTES = 500, 2**20
Answer = Callable[[Any], None]


class Replica:
    def __init__(self, path: str, is_home: bool) -> None:
        self._sqlite = apsw.Connection(path)
        self._sqlite.execute(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
            f"PRAGMA foreign_keys = {is_home};"
            "CREATE TABLE rows (key TEXT PRIMARY KEY, value BLOB); CREATE TABLE records (record);"
            "BEGIN"
        ).fetchall()
        self._is_home = is_home
        self._applied: dict[str, bytes] = {}
        self._prepared: dict[str, Any] = {}
        self._recorded_bytes = 0
        self._unsynced: list[Answer] = []
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._locking: set[asyncio.Task[None]] = set()

    def handle(self, answer: Answer, kind: str, *arguments: Any) -> None:
        getattr(self, kind)(answer, *arguments)

    def read(self, answer: Answer, keys: list[str]) -> None:
        stored, execute = "SELECT value FROM rows WHERE key = ?", self._sqlite.execute
        answer([self._applied.get(key) or execute(stored, (key,)).get for key in keys])

    def lock(self, answer: Answer, keys: list[str]) -> None:
        async def lock_and_read() -> None:
            for key in keys:
                await self._locks[key].acquire()
            self.read(answer, keys)

        self._locking.add(task := asyncio.create_task(lock_and_read()))
        task.add_done_callback(self._locking.discard)

    def run(self, answer: Answer, statements: list[Any]) -> None:
        """Run statements at once, with no isolation, and give the rows of each."""
        answer([self._sqlite.execute(*statement).fetchall() for statement in statements])

    def prepare(self, answer: Answer, name: str, changes: Any) -> None:
        self._prepared[name] = changes
        self.accept(answer, changes)

    def accept(self, answer: Answer, record: object) -> None:
        """Record something durably. All the answers of one turn of the loop share an fsync."""
        if len(self._applied) >= APPLIED_AT_ONCE or self._recorded_bytes > RECORDED_BYTES:
            self._sqlite.executemany("REPLACE INTO rows VALUES (?, ?)", self._applied.items())
            self._sqlite.execute("DELETE FROM records")
            self._applied, self._recorded_bytes = {}, 0
        encoded = msgspec.msgpack.encode(record)
        self._recorded_bytes += len(encoded)
        self._sqlite.execute("INSERT INTO records VALUES (?)", [encoded])
        if not self._unsynced:
            asyncio.get_running_loop().call_soon(self._sync)
        self._unsynced.append(answer)

    def apply(self, _: Answer, name: str) -> None:
        for puts, statements in self._prepared.pop(name):
            self._applied |= puts
            if self._is_home:
                for lock in filter(None, map(self._locks.get, puts)):
                    lock.release()
            else:
                for statement in statements:
                    self._sqlite.execute(*statement).fetchall()

    def _sync(self) -> None:
        self._sqlite.execute("COMMIT; BEGIN")
        answers, self._unsynced = self._unsynced, []
        for answer in answers:
            answer(True)
