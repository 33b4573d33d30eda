"""What a process counts. It outlives each run of the node."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class Metrics:
    def __init__(self) -> None:
        self.requests: Counter[tuple[str, str]] = Counter()
        self.errors: Counter[str] = Counter()

    @contextmanager
    def request(self, method: str, route: str) -> Iterator[None]:
        self.requests[method, route] += 1
        yield

    def failed(self, code: str) -> None:
        self.errors[code] += 1
