"""Fetches another project's source, for its tests, at the version that is installed.

Nothing of it is kept in this repository. `uv.lock` has each archive's address and hash.
"""

import hashlib
import io
import tarfile
import tempfile
import tomllib
import urllib.request
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = ROOT / "build" / "suites"


def source_of(package: str) -> Path:
    """Return the folder of a package's unpacked source archive, which is downloaded once."""
    wanted = (package, version(package))
    folder = CACHE / "-".join(wanted)
    if folder.exists():
        return folder
    locked = tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    archives = {(entry["name"], entry["version"]): entry.get("sdist") for entry in locked}
    if not (archive := archives.get(wanted)):
        raise SystemExit(f"uv.lock has no source for {folder.name}. Run this with `uv run`.")
    with urllib.request.urlopen(archive["url"], timeout=120) as answer:
        content = answer.read()
    if "sha256:" + hashlib.sha256(content).hexdigest() != archive["hash"]:
        raise SystemExit(f"The source of {folder.name} does not have the hash in uv.lock.")
    CACHE.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=CACHE) as staging,
        tarfile.open(fileobj=io.BytesIO(content)) as packed,
    ):
        packed.extractall(staging, filter="data")
        [unpacked] = Path(staging).iterdir()
        unpacked.rename(folder)
    return folder
