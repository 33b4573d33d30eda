"""Founds a cluster, links its members, and moves shards when they change.

It may import the rest of `replication/`, except `catch_up` and `damage`.
"""
