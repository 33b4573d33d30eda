"""Ranks a directed graph's vertices on Dask. Each round maps over the edges, and sums by target.

`python examples/pagerank.py EDGES RESULT` reads the table EDGES, which has the columns `source` and
`target`, and makes the table RESULT, with each vertex's rank. An edge that is there twice counts
twice. The edges stay on the workers, and the ranks go to and fro, so they must fit in one process.
"""

import argparse

import dask
import dask.dataframe
import pandas

import quorlite
from quorlite.dask import Job

DAMPING = 0.85
# Of the ranks' total change in one round. They add up to 1.
TOLERANCE = 1e-9


def votes(edges: pandas.DataFrame, shares: pandas.Series) -> pandas.Series:
    """What one partition's edges bring to each of their targets."""
    return edges["source"].map(shares).astype(float).groupby(edges["target"]).sum()


def pagerank(edges: dask.dataframe.DataFrame) -> pandas.Series:
    edges = edges.persist()
    degrees, targets = dask.compute(edges["source"].value_counts(), edges["target"].unique())
    vertices = degrees.index.union(pandas.Index(targets))
    ranks = pandas.Series(1.0, index=vertices) / len(vertices)
    partitions, change = edges.to_delayed(), 1.0
    while len(vertices) and change > TOLERANCE:
        shares = dask.delayed(ranks[degrees.index] / degrees.astype(float))
        counted = dask.compute(*[dask.delayed(votes)(part, shares) for part in partitions])
        received = pandas.concat(counted).groupby(level=0).sum()
        followed = DAMPING * received.reindex(vertices, fill_value=0.0)
        # The rest is spread evenly: the random jumps, and the rank of vertices with no way out.
        before, ranks = ranks, followed + (1 - followed.sum()) / len(vertices)
        change = (ranks - before).abs().sum()
    return ranks


def main() -> None:
    parser = argparse.ArgumentParser(description="Rank a directed graph's vertices.")
    parser.add_argument("edges", help="a table with the columns source and target")
    parser.add_argument("result", help="the table to make")
    options = parser.parse_args()

    # Without this setting, Dask would make text of numbers from a column that has no type.
    with Job() as job, dask.config.set({"dataframe.convert-string": False}):
        edges = job.read_table(
            options.edges, columns=["source", "target"], where="source NOTNULL AND target NOTNULL"
        )
        ranks = pagerank(edges).rename_axis("vertex").reset_index(name="rank")
        with quorlite.connect() as db:
            name = options.result.replace('"', '""')
            db.sql(f'CREATE TABLE "{name}" (vertex PRIMARY KEY, rank REAL)')
        print(f"{job.write_table(dask.dataframe.from_pandas(ranks), options.result):,} vertices")


if __name__ == "__main__":
    main()
