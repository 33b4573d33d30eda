"""Finds deadlocks across nodes in a wait-for graph, and breaks them.

It imports nothing else of `coordinator/`.
"""
