"""Counts the words of a text file: Dask maps over its stored lines, and reduces by word.

Start a cluster with `quorlite up`, then run `python examples/word_count.py FILE`. It needs
`pip install 'quorlite[dask]'`, and leaves the counts in the table `example_word`.
"""

import argparse
import re
import sys
import unicodedata
from contextlib import closing
from pathlib import Path

import quorlite
from quorlite.dask import Job

WORD = re.compile(r"[^\W_]+(?:'[^\W_]+)*")


def words_of(line: str) -> list[str]:
    # An accent or an apostrophe can be spelled in two ways.
    line = unicodedata.normalize("NFC", line).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return WORD.findall(line.lower())


def store(lines: list[str]) -> None:
    with closing(quorlite.dbapi.connect(autocommit=True)) as connection:
        connection.execute("DROP TABLE IF EXISTS example_line")
        connection.execute("DROP TABLE IF EXISTS example_word")
        connection.execute("CREATE TABLE example_line (text TEXT)")
        connection.execute("CREATE TABLE example_word (word TEXT PRIMARY KEY, count INT)")
        connection.executemany("INSERT INTO example_line VALUES (?)", zip(lines))


def count() -> int:
    with Job() as job:
        lines = job.read_rows("example_line").pluck(0)
        counts = lines.map(words_of).flatten().frequencies()
        frame = counts.to_dataframe(meta={"word": "string", "count": "int64"})
        return job.write_table(frame, "example_word")


def main() -> None:
    parser = argparse.ArgumentParser(description="Count the words of a text file.")
    parser.add_argument("file", type=Path)
    parser.add_argument("--encoding", default="utf-8-sig", help="such as cp1252 or utf-16")
    options = parser.parse_args()
    try:
        text = options.file.read_text(options.encoding)
    except (OSError, LookupError) as error:
        parser.error(str(error))
    except UnicodeError as error:
        parser.error(f"{options.file}: {error}. Name its encoding with --encoding.")

    store(text.splitlines())
    print(f"{count():,} different words")
    with quorlite.connect() as db:
        commonest = db.sql("SELECT * FROM example_word ORDER BY count DESC, word LIMIT 10")
    sys.stdout.reconfigure(errors="backslashreplace")
    for word, times in commonest.rows:
        print(f"{times:>9,} {word}")


if __name__ == "__main__":
    main()
