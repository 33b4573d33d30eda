"""Watches how much time, memory and disk a cluster's nodes take for one piece of work."""

import time
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread
from typing import Self

from processes import memory_megabytes
from systems import Quorlite

from quorlite.nodes.reserve import RESERVE_FILE

SAMPLE_SECONDS = 0.1


def megabytes_of(directory: Path, pattern: str = "*") -> float:
    size = 0
    for file in directory.glob(pattern):
        with suppress(FileNotFoundError):
            size += file.stat().st_size * (file.name != RESERVE_FILE)
    return size / 1e6


class Usage:
    """Measures a `with` block. Each figure is that of the node which took the most."""

    def __init__(self, system: Quorlite) -> None:
        self._system = system
        self._done = Event()
        self._sampler = Thread(target=self._sample, daemon=True)
        self.seconds = self.memory_megabytes = self.wal_megabytes = self.most_disk_megabytes = 0.0

    def disk_megabytes(self, pattern: str = "*") -> float:
        directories = (self._system.cluster.directory / name for name in self._system.names)
        return max(megabytes_of(directory, pattern) for directory in directories)

    def __enter__(self) -> Self:
        for pid in self._system.pids:
            # This makes the kernel forget the peak so far.
            Path(f"/proc/{pid}/clear_refs").write_text("5")
        self._began = time.monotonic()
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = time.monotonic() - self._began
        self._done.set()
        self._sampler.join()
        self.memory_megabytes = max(memory_megabytes(pid, peak=True) for pid in self._system.pids)

    def _sample(self) -> None:
        while True:
            self.wal_megabytes = max(self.wal_megabytes, self.disk_megabytes("*-wal"))
            self.most_disk_megabytes = max(self.most_disk_megabytes, self.disk_megabytes())
            if self._done.wait(SAMPLE_SECONDS):
                return
