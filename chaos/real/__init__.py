"""Runs chaos on real processes behind proxies, and writes its report.

Of the parts of `chaos/`, it may import `patching`, `plants`, `check`, `workloads`, `faults`, `sim`,
`simulation`, `inspection` and `seeded`.
"""
