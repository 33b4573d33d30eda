"""What the commands write is the owner's alone, under the usual umask."""

import os
import shutil
import stat

import pytest
from release_fixtures import FIXTURES

import quorlite
from quorlite.protocol.private_files import make_private_directory


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def open_to_others(directory):
    paths = [directory, *directory.rglob("*")]
    return {str(path.relative_to(directory)) for path in paths if path.stat().st_mode & 0o077}


@pytest.mark.long
@pytest.mark.parametrize("from_the_last_release", [False, True])
def test_data_and_logs(tmp_path, from_the_last_release):
    directory = tmp_path / "cluster"
    directory.mkdir()
    if from_the_last_release:
        for name in ("n1", "n2", "n3"):
            shutil.copytree(FIXTURES / "storage-2" / name, directory / name)
            (directory / f"{name}.log").touch()
        assert len(open_to_others(directory)) >= 10
    nodes = 3 if from_the_last_release else 1
    with quorlite.local_cluster(nodes, directory=directory) as cluster:
        with quorlite.connect(cluster.url) as db:
            db.put("secret", 1)
        assert open_to_others(directory) == set()


def test_a_directory_that_holds_other_things_stays_open(tmp_path):
    tmp_path.chmod(0o755)
    for name in ("quorlite.db", "quorlite.db-wal", "notes.txt"):
        (tmp_path / name).touch()
    make_private_directory(tmp_path, ["quorlite.db*"])
    assert open_to_others(tmp_path) == {".", "notes.txt"}


@pytest.mark.long
def test_backups_and_whole_exports(run, cli, tmp_path):
    with (tmp_path / "piped.db").open("wb") as piped:
        assert cli.spawn("backup", "-", stdout=piped).wait() == 0
    (tmp_path / "again.db").touch()
    run("backup", "again.db")
    run("backup", "new.db")
    run("export", "all.db")
    run("export", "keys.csv", "--prefix", "")
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    assert modes == {"keys.csv": 0o644} | dict.fromkeys(
        ["piped.db", "again.db", "new.db", "all.db"], 0o600
    )
