"""Defines the faults, and runs workloads under them round after round.

Of the parts of `chaos/`, it may import `patching`, `plants`, `check` and `workloads`.
"""
