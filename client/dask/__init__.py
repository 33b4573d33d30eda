"""Runs Dask computations over one snapshot of a cluster. docs/dask.md is the manual."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

try:
    import dask
    import dask.bag
    import dask.dataframe
except ImportError as missing:
    raise ImportError(
        "quorlite.dask needs Dask, pandas and PyArrow: pip install 'quorlite[dask]'"
    ) from missing

from quorlite._blocking.hold import SnapshotHold
from quorlite._transport.access import CaFile
from quorlite._transport.router import DEFAULT_TIMEOUT_SECONDS
from quorlite._wire.statements import Params
from quorlite.dask import _frames as _job_frames
from quorlite.dask._cluster import JobCluster
from quorlite.dask._reads import Partition, Selection
from quorlite.dask._writes import KeysTarget, PartitionWrite, TableTarget
from quorlite.protocol.errors import BadRequest

__all__ = ["Job"]


class Job:
    """Reads one snapshot, whose history is kept until `close`, and writes results back.

    The arguments are those of `quorlite.connect`. Tasks run on whichever scheduler Dask has.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        token: str | None = None,
        ca_file: CaFile | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        discover: bool = True,
    ) -> None:
        self._cluster = JobCluster(url, token, ca_file, timeout, discover)
        db = self._cluster.connect()
        try:
            self._cluster.learn(db.status())
            self._hold = SnapshotHold(db)
        except BaseException:
            db.close()
            raise
        self._closed = False

    @property
    def version(self) -> int:
        """Return the snapshot's version."""
        return self._hold.version

    def read_table(
        self,
        table: str,
        *,
        columns: Sequence[str] | None = None,
        where: str | None = None,
        params: Params | None = None,
        prefix: str = "",
        dtypes: Mapping[str, str] | None = None,
        npartitions: int | None = None,
    ) -> dask.dataframe.DataFrame:
        """Return a frame of the rows for which the SQL in `where` is true.

        `prefix` selects keys, and is only for the table `kv`.
        """
        found, partitions = self._select(table, prefix, where, params).partition(
            columns, npartitions
        )
        chosen = _job_frames.dtypes_of(found, dtypes or {})
        # Dask would otherwise make text of every object, numbers and blobs included.
        with dask.config.set({"dataframe.convert-string": False}):
            return dask.dataframe.from_map(
                _job_frames.read_frame,
                partitions,
                args=[chosen],
                meta=_job_frames.empty_frame(chosen),
                label="read-quorlite",
            )

    def read_rows(
        self,
        table: str,
        *,
        columns: Sequence[str] | None = None,
        where: str | None = None,
        params: Params | None = None,
        npartitions: int | None = None,
    ) -> dask.bag.Bag:
        """Return a bag of rows, as tuples of `None`, `int`, `float`, `str` and `bytes`."""
        found, partitions = self._select(table, "", where, params).partition(columns, npartitions)
        return _bag(Partition.read_rows, partitions, [column.name for column in found])

    def read_keys(
        self,
        prefix: str = "",
        *,
        where: str | None = None,
        params: Params | None = None,
        npartitions: int | None = None,
    ) -> dask.bag.Bag:
        """Return a bag with a `(key, value)` for each key that has the prefix.

        `where` is SQL over the table `kv`.
        """
        _, partitions = self._select("kv", prefix, where, params).partition(None, npartitions)
        return _bag(Partition.read_keys, partitions)

    def write_table(
        self, frame: dask.dataframe.DataFrame, table: str, *, replace: bool = False
    ) -> int:
        """Compute a frame, insert each row once into a table that exists, and count them."""
        self._check_open()
        if not isinstance(frame, dask.dataframe.DataFrame):
            raise BadRequest(f"write_table takes a Dask DataFrame, not a {_type_of(frame)}.")
        columns = _job_frames.check_writable(frame)
        target = TableTarget(table, columns, replace)
        with self._cluster.connect() as db:
            target.check(db)
        # A row's parent may be in any partition, so only one task can put parents first.
        if target.references:
            frame = frame.repartition(npartitions=1)
        return self._write(frame, target, _job_frames.write_frame, columns)

    def write_keys(self, pairs: dask.bag.Bag) -> int:
        """Compute a bag of `(key, value)`, put each once, and count them."""
        self._check_open()
        if not isinstance(pairs, dask.bag.Bag):
            raise BadRequest(f"write_keys takes a Dask Bag, not a {_type_of(pairs)}.")
        return self._write(pairs, KeysTarget(), PartitionWrite.apply)

    def close(self) -> None:
        """Release the snapshot. What is computed later may raise `SnapshotTooOld`."""
        self._closed = True
        self._hold.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _select(
        self, table: str, prefix: str, where: str | None, params: Params | None
    ) -> Selection:
        self._check_open()
        return Selection(self._cluster, self.version, table, prefix, where, params)

    def _write(
        self,
        result: Any,
        target: TableTarget | KeysTarget,
        task: Callable[..., int],
        *arguments: object,
    ) -> int:
        """Run one task to write each partition of a result, and return the number of rows."""
        write, partitions = PartitionWrite(self._cluster, target), result.to_delayed()
        delayed = dask.delayed(task)
        tasks = [delayed(write, part, number, *arguments) for number, part in enumerate(partitions)]
        with write.tracking_progress(len(tasks)):
            # Use the result's own scheduler, since a bag's default differs from a delayed's.
            scheduler = dask.base.get_scheduler(collections=[result])
            return sum(dask.compute(*tasks, scheduler=scheduler))

    def _check_open(self) -> None:
        if self._closed:
            raise BadRequest("This job is closed.")


def _bag(
    task: Callable[..., object], partitions: list[Partition], *arguments: object
) -> dask.bag.Bag:
    delayed = dask.delayed(task)
    return dask.bag.from_delayed([delayed(partition, *arguments) for partition in partitions])


def _type_of(value: object) -> str:
    return f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"
