import re
import runpy
from pathlib import Path

import pytest

import quorlite

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/python.md").read_text()


@pytest.mark.filterwarnings("ignore:pandas only supports")
def test_the_manuals_examples_run(cluster, monkeypatch):
    monkeypatch.setenv("QUORLITE_URL", cluster.url)
    examples = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


def test_the_manual_names_everything_public():
    assert [name for name in quorlite.__all__ if not re.search(rf"\b{name}\b", MANUAL)] == []


def test_the_seat_booking_example_runs(cluster, monkeypatch, capsys):
    monkeypatch.setenv("QUORLITE_URL", cluster.url)
    runpy.run_path(str(ROOT / "examples/book_seats.py"), run_name="__main__")
    assert capsys.readouterr().out == "8 buyers, 5 seats: 5 sold, 3 turned away\n"
