"""Keeps the log and the counts, and answers when a peer asks what the node is doing.

Of the parts of `server/`, it may import `config`, `runtime` and `peers`.
"""
