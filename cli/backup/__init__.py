"""Writes a backup from a cluster or from stopped nodes, and restores one.

Of the parts of `cli/`, it may import `common`, `formats` and `transfer`.
"""
