import io
import json
import tracemalloc

import pytest

from quorlite.cli.formats.file_layout import FileLayout
from quorlite.cli.formats.json_reader import WINDOW_CHARACTERS
from quorlite.cli.formats.key_column import keyed
from quorlite.cli.formats.readers import read_runs
from quorlite.cli.formats.rows import BadFile, FileTraits


def read_rows(*arguments):
    return (row for run in read_runs(*arguments) for row in run.rows())


def read(content, file_format="csv", **layout):
    file = io.BytesIO(content if isinstance(content, bytes) else content.encode())
    runs = keyed(read_runs(file, FileLayout(file_format, **layout)), "id")
    return {key: row for keys, run in runs for key, row in zip(keys, run.rows(), strict=True)}


@pytest.mark.parametrize(
    "content, layout",
    [
        ('id,name\n0042,NA\n7,"é, ü"\n', {}),
        ('\ufeffid,name\r\n0042,NA\r\n7,"é, ü"', {}),
        ('\ufeffid,name\r0042,NA\r7,"é, ü"\r', {"encoding": "utf-8"}),
        ("id;name\n0042;NA\n7;é, ü\n", {}),
        ("id\tname\n0042\tNA\n7\té, ü\n", {"file_format": "tsv"}),
        ("id;name\n0042;NA\n7;é, ü\n", {"file_format": "tsv"}),
        ("sep=:\nid:name\n0042:NA\n7:é, ü\n", {}),
        ("id:name\n0042:NA\n7:é, ü\n", {"delimiter": ":"}),
        ('\n,\nid,name\n\n0042,NA\n,\n7,"é, ü"\n \n', {}),
        (',id,name,,\n,0042,NA,,\n,7,"é, ü",,\n', {}),
        ('id, name\n0042, NA\n7, "é, ü"\n', {}),
        ('"name\n";id\nNA;0042\né, ü;7\n', {}),
        ('Parts\nid,name\n0042,NA\n7,"é, ü"\n', {"skip_lines": 1}),
        ('id,name\n0042,NA\n7,"é, ü"\n'.encode("utf-16"), {"encoding": "utf-16"}),
        ('[{"id":"0042","name":"NA"},\n{"id":"7","name":"é, ü"}]', {"file_format": "json"}),
        ('\ufeff{"id":"0042","name":"NA"}\r\n\n{"id":"7","name":"é, ü"}', {"file_format": "jsonl"}),
    ],
)
def test_every_way_of_saving_a_file_gives_the_same_rows(content, layout):
    assert {key: json.loads(row.json) for key, row in read(content, **layout).items()} == {
        "0042": {"id": "0042", "name": "NA"},
        "7": {"id": "7", "name": "é, ü"},
    }


def test_csv_fields_keep_their_line_breaks_spaces_and_length():
    rows = read(f'id,note\r\n1,"a\r\n""b"""\r\n2, c \r\n3,{"x" * 200_000}\r\n')
    assert [(row.line, row.fields["note"]) for row in rows.values()] == [
        (2, 'a\r\n"b"'),
        (4, " c "),
        (5, "x" * 200_000),
    ]


def test_json_numbers_keep_their_spelling():
    rows = read('[{"id": 1.50,\n "n": [9007199254740993, 4.0, 1e999, -0]}]', "json")
    assert rows["1.50"].json == '{"id":1.50,"n":[9007199254740993,4.0,1e999,-0]}'


def test_a_json_row_may_straddle_the_window_at_any_character():
    row = r'{"id":"a\"b","n":[-1.5e+10,true,false,null],"s":"\ud83d\ude00"}'
    for inside in range(len(row) + 1):
        rows = read("[" + " " * (WINDOW_CHARACTERS - 1 - inside) + row + "]", "json")
        assert rows['a"b'].json == row


@pytest.mark.parametrize(
    "file_format, content, message",
    [
        ("csv", "id,name\n1,a\n2\n", "line 3: the row has 1 field,"),
        ("csv", "id,name\n1,a, b\n", "line 2: the row has 3 fields"),
        ("csv", "id,name,name\n1,a,b\n", 'line 1: .* "name" twice'),
        ("csv", "id,\n1,a\n", "line 2: column 2 .* no name"),
        ("csv", "id,name\n1,a\nid,name\n", "line 3: the header appears again"),
        ("csv", 'id,name\n1,"a\n2,b\n', "line 2: a quoted field"),
        ("csv", 'id,name\n1,"a\n2,"b"\n', "line 2: a quoted field"),
        ("csv", "id;price, net\n1;2,5\n", "line 1: .*--delimiter"),
        ("csv", "Parts\nid\n1\n", "line 2: .*--skip-lines"),
        ("csv", "code,name\n1,a\n", 'no key column "id"; it has "code", "name"'),
        ("csv", "ID,Id\n1,a\n", 'as the file spells it, "ID"'),
        ("csv", "id,name\n ,a\n", "line 2: .* is empty"),
        ("csv", "id\n1\n2\n1\n", 'line 4: the key "1" is also on line 2'),
        ("csv", b"id\n" + b"\n" * 20_000 + b"caf\xe9\n", "line 20002: .*--encoding"),
        ("jsonl", '{"id":1}\n{"id":"1"}', "line 2: .* also on line 1"),
        ("jsonl", '{"id":1}\n{"id":null}', "line 2: .* is empty"),
        ("jsonl", '{"id":true}', "neither text nor a number"),
        ("jsonl", '{"id":1}\n[2]', "line 2: expected a row"),
        ("jsonl", '{"id":1,\n{"id":2}', "line 2: invalid JSON .* starts on line 1"),
        ("jsonl", '{"id":1,"n":NaN}', "line 1: NaN"),
        ("jsonl", '{"id":1,"a":{"n":1,"n":2}}', '"n" appears twice'),
        ("jsonl", r'{"id":"\ud800"}', "line 1: "),
        ("jsonl", '{"id":' + "[" * 100_000, "nested too deeply"),
        ("json", '[{"id":1},\n{"id":2}', "line 2: .* found the end of the file"),
        ("json", '[{"id":1},\n{"id":"2', "line 2: invalid JSON"),
        ("json", '[{"id":1}]\n[{"id":2}]', "line 2: expected nothing after the array"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_doubtful_file_is_refused_with_its_line_and_cause(file_format, content, message):
    with pytest.raises(BadFile, match=message):
        read(content, file_format)


@pytest.mark.parametrize("file_format", ["csv", "json"])
def test_memory_does_not_grow_with_the_file(file_format):
    rows = [{"id": f"{number:02000}"} for number in range(4000)]
    lines = "id\n" + "\n".join(row["id"] for row in rows)
    content = (json.dumps(rows) if file_format == "json" else lines).encode()
    file = io.BytesIO(content)
    tracemalloc.start()
    count = sum(len(keys) for keys, _ in keyed(read_runs(file, FileLayout(file_format)), "id"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == len(rows)
    assert peak < len(content) / 8


def notes_in(content, file_format="tsv", **layout):
    found = FileTraits()
    rows = read_rows(io.BytesIO(content.encode()), FileLayout(file_format, **layout), found)
    return [row.fields["note"] for row in rows], " ".join(found.notes.values())


@pytest.mark.parametrize(
    "rows, notes",
    [
        ('1\t"Blue" moon\n2\t"Red"\n', ['"Blue" moon', '"Red"']),
        ('1\t"Hello\n2\tmiddle\n', ['"Hello', "middle"]),
        ('"1\tsize 12"\n', ['size 12"']),
        ('1\tsize 12"\n', ['size 12"']),
        ('1\t"two\nlines"\n2\t"a\tb"\n', ["two\nlines", "a\tb"]),
    ],
)
def test_a_tsv_shows_whether_it_quotes(rows, notes):
    assert notes_in("id\tnote\n" + rows)[0] == notes


@pytest.mark.parametrize(
    "content",
    [
        'id\tnote\n1\t"Hello\n2\tmiddle\n3\tsize 12"\n',
        'id\tnote\r\n1\t"Hello\r\n2\tmiddle\r\n3\tsize 12"\r\n',
        'id\tnote\n1\t"Hello"\n2\tmiddle\n3\tsize 12"\n',
        'id\tnote\n1\t"Hello"\n2\t"Blue" moon\n3\tsize 12"\n',
        'id,note\n1,"Hello\n2,middle\n3,size 12"\n',
        'id|note\na|"Hello\nb|middle\nc|size 12"\n',
        'id,note\n1,"Hello" you\n2,middle\n3,size 12"\n',
    ],
)
def test_quotes_that_could_be_text_are_refused_with_the_option(content):
    with pytest.raises(BadFile, match="--quoting none"):
        notes_in(content, "csv")
    notes, _ = notes_in(content, "csv", quoting="none")
    assert (len(notes), notes[0][:6], notes[2]) == (3, '"Hello', 'size 12"')


@pytest.mark.parametrize(
    "content",
    [
        'id\tt\n0\t"a ""b"" c"\n1\t"Hello\n2\tmiddle\n3\tsize 12"\n',
        'id\tt\n1\t"two\nlines"\n2\t"a\n3\tb"\n',
        'id\tt\n1\t"Hello\n2\tsay ""hi""\n \n3\tsize 12"\n',
        '1\t"Hello\n2\tmiddle\n3\tsize 12"\n',
        '1,"Hello\n2,middle\n3,size 12"\n',
    ],
)
def test_rows_are_not_merged_for_other_quotes_or_for_want_of_a_header(content):
    with pytest.raises(BadFile, match=r"looks like a row.*--quoting none"):
        list(read_rows(io.BytesIO(content.encode()), FileLayout("csv")))


@pytest.mark.parametrize(
    "content",
    [
        'id\tnote\n1\t"Hello\n2\tmiddle\n3\tsize 12"\r\n',
        'id,note\n0,"a, b"\n1,"Hello\n2,middle\n3,size 12"\n',
    ],
)
def test_lines_that_are_read_as_one_row_are_reported(content):
    notes, said = notes_in(content, "csv")
    assert notes[-1].count("\n") == 2
    assert "read as one row" in said and "--quoting none" in said
    assert notes_in(content, "csv", quoting="csv") == (notes, "")


def test_a_field_of_several_lines_is_one_where_the_file_quotes():
    assert notes_in('id\tnote\n1\t"a\n2\tb"\n', quoting="csv")[0] == ["a\n2\tb"]
    assert notes_in('id,note\n1,"1 Main St\nTroy, NY"\n', "csv")[0] == ["1 Main St\nTroy, NY"]


@pytest.mark.parametrize(
    "field, changed, option, layout, kept",
    [
        ('"\'-5 below"', "-5 below", "--keep-apostrophes", {"keep_apostrophes": True}, "'-5 below"),
        ('"Hello"', "Hello", "--quoting none", {"quoting": "none"}, '"Hello"'),
    ],
)
def test_what_is_dropped_from_a_field_is_said(field, changed, option, layout, kept):
    notes, said = notes_in(f"id\tnote\n1\t{field}\n")
    assert notes == [changed]
    assert "line 2" in said and option in said
    assert notes_in(f"id\tnote\n1\t{field}\n", **layout) == ([kept], "")


@pytest.mark.parametrize("header", [",ID,index", '"","ID","index"'])
def test_an_unnamed_index_gets_a_name_and_a_key_any_case(header):
    assert read(header + "\n0,7,a\n")["7"].fields == {"index_": "0", "ID": "7", "index": "a"}
