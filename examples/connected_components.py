"""Finds a graph's connected components on Dask, in one pass over its edges.

`python examples/connected_components.py EDGES RESULT` reads the table EDGES, which has the columns
`source` and `target`, and makes the table RESULT, which names each vertex's component by its least
vertex. The vertices must fit in one worker's memory, and the edges need not.
"""

import argparse
from collections.abc import Iterable
from itertools import chain

import dask
import dask.bag

import quorlite
from quorlite.dask import Job

Vertex = int | str
Edge = tuple[Vertex, Vertex]


def stars(edges: Iterable[Edge]) -> list[Edge]:
    """A graph with the same components, in which each vertex has one edge: to the least."""
    parent: dict[Vertex, Vertex] = {}

    def root(vertex: Vertex) -> Vertex:
        while parent.setdefault(vertex, vertex) != vertex:
            parent[vertex] = parent[parent[vertex]]
            vertex = parent[vertex]
        return vertex

    for source, target in edges:
        least, other = sorted([root(source), root(target)])
        parent[other] = least
    return [(vertex, root(vertex)) for vertex in parent]


def merged(graphs: Iterable[list[Edge]]) -> list[Edge]:
    return stars(chain.from_iterable(graphs))


def main() -> None:
    parser = argparse.ArgumentParser(description="Find a graph's connected components.")
    parser.add_argument("edges", help="a table with the columns source and target")
    parser.add_argument("result", help="the table to make")
    options = parser.parse_args()

    # Without this setting, Dask would make text of vertices that are numbers.
    with Job() as job, dask.config.set({"dataframe.convert-string": False}):
        edges = job.read_rows(
            options.edges, columns=["source", "target"], where="source NOTNULL AND target NOTNULL"
        )
        labels = edges.reduction(stars, merged, out_type=dask.bag.Bag)
        frame = labels.to_dataframe(meta={"vertex": object, "component": object})
        with quorlite.connect() as db:
            name = options.result.replace('"', '""')
            db.sql(f'CREATE TABLE "{name}" (vertex PRIMARY KEY, component)')
        print(f"{job.write_table(frame, options.result):,} vertices")


if __name__ == "__main__":
    main()
