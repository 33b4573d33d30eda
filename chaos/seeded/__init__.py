"""Runs chaos in the simulator, where a seed decides everything.

Of the parts of `chaos/`, it may import `patching`, `plants`, `check`, `workloads`, `faults`, `sim`,
`simulation` and `inspection`.
"""
