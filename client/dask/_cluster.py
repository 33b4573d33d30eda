"""Connects a job's tasks to the cluster, from whichever machine they run on."""

import os
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quorlite._blocking.database import Database
from quorlite._core.database import open_database
from quorlite._transport.access import Access, CaFile, access_to
from quorlite._transport.blocking import BlockingTransport, run_inline
from quorlite._transport.router import Router
from quorlite._transport.urls import node_urls
from quorlite.protocol.credentials import CA_FILE_VARIABLE


class JobCluster:
    """Carries the cluster's addresses and credentials to the workers, and displays no secret.

    It is not a dataclass, because Dask would take that apart and show its fields as a task's
    arguments.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None,
        token: str | None,
        ca_file: CaFile | None,
        timeout: float,
        discover: bool,
    ) -> None:
        self.timeout = timeout
        self._urls = node_urls(url, ca_file)
        self._discover = discover
        access = access_to(self._urls, token, ca_file)
        self._token, self._keeps_to_loopback = access.token, access.keeps_to_loopback
        self._uses_tls = access.tls is not None
        # A worker may lack the file, so its content is kept. PEM allows any bytes in comments.
        ca_file = (ca_file or os.environ.get(CA_FILE_VARIABLE)) if self._uses_tls else None
        self._authority = Path(ca_file).read_bytes().decode("ascii", "ignore") if ca_file else None
        self._identity: str | None = None
        self._url_of: dict[str, str] = {}

    def __repr__(self) -> str:
        return f"<Quorlite at {self._urls[0]}>"

    def learn(self, status: dict[str, Any]) -> None:
        """Take note of the cluster's identity and its members."""
        self._identity = status["cluster"]
        if self._discover:
            access = self._access()
            urls = {node["name"]: access.url_of(node["http"]) for node in status["nodes"]}
            self._url_of = {name: url for name, url in urls.items() if url}

    def connect(self, preferred: Sequence[str] = ()) -> Database:
        """Return a client that asks these nodes first, in this order, and the rest if they fail."""
        access, known = self._access(), self._url_of
        first = [known[name] for name in preferred if name in known]
        urls = list(dict.fromkeys([*first, *self._urls, *known.values()]))
        discovery = access.url_of if self._discover else None
        router = Router(BlockingTransport(access), urls, self.timeout, discovery)
        # From a worker's machine, the same address may lead to another cluster.
        router.nodes._cluster = self._identity
        return Database(run_inline(open_database(router, access)))

    def _access(self) -> Access:
        tls = ssl.create_default_context(cadata=self._authority) if self._uses_tls else None
        return Access(self._token, tls, self._keeps_to_loopback)
