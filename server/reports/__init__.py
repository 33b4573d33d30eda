"""Presents the state of the cluster, as status, activity and Prometheus metrics.

Of the parts of `server/`, it may import `config`, `runtime`, `peers`, `monitoring`, `repairs`,
`node` and `host`.
"""
