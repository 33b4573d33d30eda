import signal

import pytest

import quorlite
from quorlite.cli.common.failure import Failure
from quorlite.cli.formats.file_layout import FileLayout
from quorlite.cli.importer.key_import import BATCH_ROWS, import_keys


def numbered_csv(count):
    return "id,note\n" + "".join(f"{number:04},NA\n" for number in range(count))


@pytest.mark.long
def test_a_file_of_several_batches_reads_back(cli, db, prefix, tmp_path):
    (tmp_path / "rows.CSV").write_text(numbered_csv(1201))
    output = cli.succeeds("import", tmp_path / "rows.CSV", "--prefix", prefix, "--key", "id")
    assert "Imported 1,201 rows" in output
    assert {item.key: item.value for item in db.scan(prefix)} == {
        f"{prefix}{number:04}": {"id": f"{number:04}", "note": "NA"} for number in range(1201)
    }


def test_json_from_a_pipe_stays_exact(cli, db, prefix):
    row = '{"id":9007199254740993,"price":4.10}'
    cli.succeeds("import", "-", "--format", "jsonl", "--prefix", prefix, "--key", "id", stdin=row)
    assert db.get_item(prefix + "9007199254740993").json == row


def test_a_fault_at_the_end_of_a_file_writes_nothing(cli, db, prefix, tmp_path):
    (tmp_path / "rows.csv").write_text(numbered_csv(1200) + "0000,again\n")
    message = cli.fails("import", tmp_path / "rows.csv", "--prefix", prefix, "--key", "id")
    assert "rows.csv, line 1202" in message
    assert message.endswith("Nothing was written.")
    assert list(db.scan(prefix)) == []


def test_a_row_that_the_cluster_refuses_is_named(cli, db, prefix, tmp_path):
    (tmp_path / "rows.csv").write_text(numbered_csv(7) + "k" * 5000 + ",long\nlast,row\n")
    message = cli.fails("import", tmp_path / "rows.csv", "--prefix", prefix, "--key", "id")
    assert "line 9: the row was refused" in message
    assert f'the first 7 rows, up to "{prefix}0006" on line 8, and no others' in message
    assert len(list(db.scan(prefix))) == 7


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_import_says_what_was_written(cli, db, prefix, wait_until, stop):
    process = cli.spawn("import", "-", "--format", "csv", "--prefix", prefix, "--key", "id")
    process.stdin.write(numbered_csv(BATCH_ROWS + 10))
    process.stdin.flush()
    wait_until(lambda: db.get(prefix + "0000"))
    process.send_signal(stop)
    process.wait()
    assert f"the first {BATCH_ROWS} rows" in cli.failure_of(process, status=128 + stop)
    assert len(list(db.scan(prefix))) == BATCH_ROWS


@pytest.mark.parametrize(
    "error, ending",
    [
        (quorlite.OutcomeUnknown("No answer."), "on line 501, perhaps the next 500 rows"),
        (quorlite.Unavailable("No majority. Nothing was written."), "majority. Written: the first"),
    ],
)
def test_a_cluster_lost_midway_is_accounted_for(cluster, tmp_path, monkeypatch, error, ending):
    answers = [None, error]

    def atomic(_db, _ops):
        if answer := answers.pop(0):
            raise answer

    monkeypatch.setattr(quorlite.Database, "atomic", atomic)
    (tmp_path / "rows.csv").write_text(numbered_csv(4 * BATCH_ROWS))
    with (tmp_path / "rows.csv").open("rb") as file, pytest.raises(Failure, match=ending):
        import_keys(cluster.url, file, FileLayout("csv"), "p/", "id")


@pytest.mark.parametrize(
    "arguments, status, message",
    [
        (["no-such-file.csv"], 2, "No such file"),
        (["-"], 1, "--format"),
        (["-", "--encoding", "base64"], 2, "not a text encoding"),
        (["-", "--delimiter", ";;"], 2, "one character"),
        (["-", "--format", "json", "--delimiter", ";"], 2, "CSV"),
    ],
)
def test_wrong_arguments_are_named(cli, arguments, status, message):
    assert message in cli.fails("import", *arguments, "--prefix", "p", "--key", "id", status=status)
