"""Makes files and directories that only their owner can read, whatever the umask."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

PRIVATE_FILE, PRIVATE_DIRECTORY = 0o600, 0o700


def private_opener(path: str | os.PathLike[str], flags: int) -> int:
    """Open a file for `open`, and see that it is private, whether it is new or not."""
    descriptor = os.open(path, flags, PRIVATE_FILE)
    _close_to_others(Path(path))
    return descriptor


def make_private_directory(directory: Path, own_names: Iterable[str]) -> None:
    """Make a directory, or close an existing one's entries that match these patterns.

    The directory itself is closed too, unless it has other entries, as a home directory has.
    """
    directory.mkdir(PRIVATE_DIRECTORY, parents=True, exist_ok=True)
    own = {path for pattern in own_names for path in directory.glob(pattern)}
    for path in own:
        # A node that is running may delete a file meanwhile.
        with suppress(FileNotFoundError):
            _close_to_others(path)
    if directory.stat().st_uid == os.getuid() and own.issuperset(directory.iterdir()):
        _close_to_others(directory)


def _close_to_others(path: Path) -> None:
    mode = path.stat().st_mode
    if mode & 0o077 and (stat.S_ISREG(mode) or stat.S_ISDIR(mode)) and not mode & stat.S_ISVTX:
        path.chmod(stat.S_IMODE(mode) & ~0o077)
