"""Runs those coroutines without an event loop, and builds on the result.

Of the parts of `client/`, it may import `_wire`, `_transport` and `_core`.
"""
