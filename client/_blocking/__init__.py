"""Runs the coroutines of `_core` without an event loop, and builds sessions and batches on them.

Of the parts of `client/`, it may import `_wire`, `_transport` and `_core`.
"""
