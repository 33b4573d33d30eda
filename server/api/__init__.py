"""Defines the routes, and takes a request from its bytes to its answer with no socket.

Of the parts of `server/`, it may import `config`, `runtime`, `peers`, `monitoring`, `repairs`,
`node`, `hrana`, `host` and `reports`.
"""
