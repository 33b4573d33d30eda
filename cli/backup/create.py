"""Makes a backup from start to end, of a live cluster or of stopped nodes' directories."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import quorlite
from quorlite.cli.backup.reader import BadBackup, open_backup
from quorlite.cli.backup.salvage import Salvage
from quorlite.cli.backup.stopped_node import StoppedNode
from quorlite.cli.backup.writer import BackupSource, write_backup
from quorlite.cli.common.failure import Failure, cause_of
from quorlite.cli.common.progress import progress_bars
from quorlite.cli.common.terminal import tell
from quorlite.cli.common.whole_file import STANDARD_OUTPUT, whole_file
from quorlite.cli.transfer.backup_calls import held_snapshot


def back_up_cluster(url: str | None, file: str) -> tuple[int, int]:
    taken_micros = time.time_ns() // 1000
    try:
        with held_snapshot(url) as (calls, manifest):
            version = manifest.version
            _refuse_to_replace(file, unless_of=manifest.cluster)
            source = BackupSource(
                manifest,
                lambda table, database: calls.pages(version, table.name, database),
                version,
                taken_micros,
            )
            return _write(source, file), version
    except quorlite.SnapshotTooOld as error:
        raise Failure(
            "The snapshot's history is gone, as when this command was out of touch with the "
            "cluster for too long. No backup was written; run it again."
        ) from error
    except quorlite.QuorliteError as error:
        cause = cause_of(error)
        raise Failure(f"{cause} No backup was written.") from error


def back_up_directories(
    directories: Sequence[Path], file: str, best_effort: bool
) -> tuple[int, int]:
    # Even an earlier backup may have what a salvage lacks.
    _refuse_to_replace(file, unless_of=None)
    with ExitStack() as cleanup:
        salvage = Salvage([StoppedNode(directory, cleanup) for directory in directories])
        defects = salvage.defects()
        if defects and not best_effort:
            raise Failure(
                f"{' '.join(defects)} Give more directories, restore the last backup instead, or "
                "add --best-effort to save what there is. No backup was written."
            )
        source = salvage.source()
        rows = _write(source, file)
    tell([*defects, salvage.possible_loss()])
    return rows, source.manifest.version


def _write(source: BackupSource, file: str) -> int:
    with whole_file(file, private=True) as draft, progress_bars() as progress:
        rows, notices = write_backup(source, draft, progress)
    tell(notices)
    return rows


def _refuse_to_replace(file: str, unless_of: str | None) -> None:
    """Refuse to overwrite another cluster's backup, which may be the only copy of its data."""
    if file == STANDARD_OUTPUT:
        return
    # It would be played into the new file.
    for journal in filter(os.path.exists, (f"{file}-wal", f"{file}-journal")):
        raise Failure(f"{journal} exists; remove it, or choose another name.")
    if not os.path.isfile(file) or os.path.getsize(file) == 0:
        return
    with suppress(BadBackup), open_backup(Path(file)) as earlier:
        if earlier.facts.cluster == unless_of:
            return
    what = "exists, and is not a backup of this cluster" if unless_of else "exists"
    raise Failure(f"{file} {what}; remove it, or choose another name.")
