"""The examples that run on Dask agree with a Counter and with networkx."""

import runpy
import sys
from collections import Counter
from pathlib import Path
from random import Random

import pytest

import quorlite

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def run(cluster, monkeypatch):
    import dask

    def run(example, *arguments):
        monkeypatch.setattr(sys, "argv", [example, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / example), run_name="__main__")

    monkeypatch.setenv("QUORLITE_URL", cluster.url)
    with dask.config.set(scheduler="threads"):
        yield run


@pytest.fixture
def db(cluster):
    with quorlite.connect(cluster.url) as db:
        yield db
        for table in ("example_line", "example_word", "example_edge", "example_result"):
            db.sql(f"DROP TABLE IF EXISTS {table}")


def test_word_count(run, db, tmp_path, capsys):
    random, path = Random(1), tmp_path / "text"
    words = random.choices(["the", "nan", "null", "007", "café", "don't", "море"], k=2000)
    text = "".join(word + random.choice([" ", ", ", ".\r\n", "--", "_\n\n"]) for word in words)
    path.write_text(text.replace("the", "The").replace("é", "e\u0301", 9), "utf-8-sig")
    run("word_count.py", path)
    assert dict(db.sql("SELECT * FROM example_word").rows) == Counter(words)
    assert capsys.readouterr().out.startswith("7 different words\n")

    path.write_text(text, "utf-16")
    with pytest.raises(SystemExit):
        run("word_count.py", path)
    assert "--encoding." in capsys.readouterr().err


def stored_graph(db, edges):
    import networkx

    db.sql("CREATE TABLE example_edge (source INT, target INT)")
    rows = ",".join(["(?, ?)"] * len(edges))
    db.sql(f"INSERT INTO example_edge VALUES {rows}", [end for edge in edges for end in edge])
    return networkx.MultiDiGraph(edges)


def random_edges(vertices, count):
    random = Random(2)
    return [(random.randrange(vertices), random.randrange(vertices)) for _ in range(count)]


def test_connected_components(run, db):
    import networkx

    graph = stored_graph(db, random_edges(400, 220))
    components = list(networkx.weakly_connected_components(graph))
    assert len(components) > 20
    run("connected_components.py", "example_edge", "example_result")
    expected = {vertex: min(component) for component in components for vertex in component}
    assert dict(db.sql("SELECT * FROM example_result").rows) == expected


@pytest.mark.long
def test_pagerank(run, db):
    import networkx

    # With a loop, an edge that is there twice, a vertex with no way out and one with no way in.
    graph = stored_graph(db, [*random_edges(60, 400), (1, 1), (2, 99), (2, 99), (98, 3)])
    run("pagerank.py", "example_edge", "example_result")
    expected = networkx.pagerank(graph, tol=1e-13)
    assert dict(db.sql("SELECT * FROM example_result").rows) == pytest.approx(expected, abs=1e-8)
