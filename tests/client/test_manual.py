import re
import runpy
from pathlib import Path

import pytest

import quorlite

ROOT = Path(__file__).parents[2]
PAGES = {page: (ROOT / "docs" / page).read_text() for page in ("python.md", "live.md")}


@pytest.mark.filterwarnings("ignore:pandas only supports")
@pytest.mark.parametrize("page", PAGES)
def test_the_manuals_examples_run(cluster, monkeypatch, page):
    monkeypatch.setenv("QUORLITE_URL", cluster.url)
    examples = re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


def test_the_manual_names_everything_public():
    manual = "".join(PAGES.values())
    assert [name for name in quorlite.__all__ if not re.search(rf"\b{name}\b", manual)] == []


EXAMPLES = {
    "book_seats": ["8 buyers, 5 seats: 5 sold, 3 turned away"],
    "bank_transfers": ["Totals seen during 100 transfers: [1000]"],
    "live_configuration": [
        "{'host': 'blue'}",
        "{'host': 'green', 'port': 8443}",
        "{'host': 'green', 'port': 8443, 'debug': True}",
        "{'host': 'green', 'port': 8443}",
    ],
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(cluster, monkeypatch, capsys, name):
    monkeypatch.setenv("QUORLITE_URL", cluster.url)
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines() == EXAMPLES[name]
