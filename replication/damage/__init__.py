"""Finds rows that a replica has lost or has wrong, and mends them from its peers.

It may import the rest of `replication/`.
"""
