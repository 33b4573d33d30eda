"""Runs a node as a process, and serves its HTTP API. It may import `query` and what is below.

Each of its parts imports only those listed before it.

    config      Reads a node's config file, secrets and certificates.
    runtime     Gives a node its real disk, sockets and threads.
    peers       Secures the connections between nodes, before any message is sent.
    monitoring  Keeps the log and the counts, and answers when a peer asks what the node is doing.
    repairs     Rebuilds derived data after rows have been repaired.
    node        Wires the parts of one run of a node together.
    hrana       Speaks the protocol of libSQL's clients, and keeps their streams.
    host        Starts a node again whenever a run ends.
    reports     Presents the state of the cluster, as status, activity and Prometheus metrics.
    api         Defines the routes, and takes a request from its bytes to its answer with no socket.
    http        Serves HTTP: connections, TLS, tokens, limits and streams.
    process     Runs all of it as `quorlite node`.
"""
