"""Stands in for time, disks, the network and threads.

Of the parts of `chaos/`, it may import `patching`, `plants`, `check`, `workloads` and `faults`.
"""
