"""Secures the connections between nodes, before any message is sent.

Of the parts of `server/`, it may import `config` and `runtime`.
"""
