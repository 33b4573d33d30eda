"""Makes an output file appear only once all of it is written."""

import os
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from quorlite.protocol.private_files import PRIVATE_FILE

STANDARD_OUTPUT = "-"


def whole_file(name: str, private: bool = False) -> AbstractContextManager[Path]:
    """Give an empty draft, which takes the name if the block ends well.

    One that is not `private` gets the mode of the file that it replaces, or the usual one.
    """
    if name == STANDARD_OUTPUT or (os.path.exists(name) and not os.path.isfile(name)):
        return _copied_to_stream(name, private)
    return _renamed(name, private)


@contextmanager
def _renamed(name: str, private: bool) -> Iterator[Path]:
    target = Path(name).resolve()
    draft = target.with_name(f".quorlite-{secrets.token_hex(6)}.partial")
    try:
        try:
            draft.touch(PRIVATE_FILE if private or target.exists() else 0o666, exist_ok=False)
        except OSError as error:
            raise OSError(error.errno, error.strerror, name) from None
        if target.exists() and not private:
            shutil.copymode(target, draft)
        yield draft
        _sync(draft)
        draft.replace(target)
        _sync(target.parent)
    finally:
        draft.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _copied_to_stream(name: str, private: bool) -> Iterator[Path]:
    """Copy a draft to a stream at the end, so that a slow reader cannot outlast the snapshot."""
    with tempfile.NamedTemporaryFile() as draft:
        yield Path(draft.name)
        to_standard_output = name == STANDARD_OUTPUT
        target = sys.stdout.fileno() if to_standard_output else name
        with open(target, "wb", closefd=not to_standard_output) as stream:
            # The shell may have opened a file for it.
            if private and stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
                os.fchmod(stream.fileno(), PRIVATE_FILE)
            shutil.copyfileobj(draft, stream)
