"""Starts and stops a cluster of real processes on this machine.

Of the parts of `client/`, it may import `_wire`, `_transport`, `_core` and `_blocking`.
"""
