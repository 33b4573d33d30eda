"""Serves HTTP: connections, TLS, tokens, limits and streams.

Of the parts of `server/`, it may import `config`, `runtime`, `peers`, `monitoring`, `repairs`,
`node`, `hrana`, `host`, `reports` and `api`.
"""
