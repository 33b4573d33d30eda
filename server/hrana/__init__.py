"""Speaks Hrana over HTTP, the protocol of libSQL's clients, in JSON.

A stream stands for one SQLite connection. It has no way of its own to run anything: a statement
goes where those of `/v1/sql` go, and a transaction is one of those that `/v1/txns` opens. Each part
imports only those listed before it.

    messages     Defines the requests and the answers.
    values       Converts values between Hrana's JSON and the engine's.
    errors       Gives an error the code and message that the clients expect.
    preparation  Decodes and checks a whole request before any of it runs.
    session      Runs statements as a connection does, BEGIN and COMMIT among them.
    results      Encodes results, within the limit on their size.
    batches      Runs the steps of a batch, and reruns a transaction that began in it.
    streams      Keeps streams between their requests, each under a baton.
    service      Answers a pipeline or a cursor.

Of the parts of `server/`, it may import `config`, `runtime`, `peers`, `monitoring`, `repairs` and
`node`.
"""
