"""Loads a text file or a SQLite database into a cluster.

Of the parts of `cli/`, it may import `common`, `formats`, `transfer` and `backup`.
"""
