"""The manual's examples run, and its tables are whole."""

import re
from pathlib import Path

import pytest

from quorlite.protocol.errors import ERRORS_BY_CODE
from quorlite.protocol.limits import Limits
from quorlite.server.api.routes import ROUTES

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("page", ["README.md", "docs/development.md"])
def test_examples_run(cluster, page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    names = {}
    for example in examples:
        exec(example.replace("http://127.0.0.1:7401", cluster.url), names)


@pytest.mark.parametrize(
    ("pages", "names"),
    [
        (["docs/operating.md"], [f"`{name}`" for name in Limits.model_fields]),
        (["docs/http.md"], [f"`{code}`" for code in ERRORS_BY_CODE]),
        (
            ["docs/http.md", "docs/dask.md", "docs/javascript.md"],
            [f"`{route.method} {route.path}" for route in ROUTES],
        ),
    ],
)
def test_nothing_is_left_out(pages, names):
    text = "".join((ROOT / page).read_text() for page in pages)
    assert [name for name in names if name not in text] == []


def test_the_tour_names_only_files_that_exist():
    named = re.findall(r"`(\w+/[\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 30
    assert [name for name in named if not (ROOT / name).is_file()] == []
