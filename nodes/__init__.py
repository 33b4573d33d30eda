"""Runs one replica: its SQLite store, its lock table and its side of two-phase commit.

It may import only `protocol/`.
"""
