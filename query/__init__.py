"""Runs SQL. SQLite evaluates everything, and this package decides where, and which rows move.

A statement is parsed, analysed, planned and executed. It may import `coordinator` and what is
below.

Each of its parts imports only those listed before it.

    parse             Cuts SQL text into tokens and clauses, with no knowledge of any schema.
    schema            Describes the tables, views and indexes, and how their rows and keys are
                      stored.
    scratch           Runs SQLite on scratch databases, which hold only the rows that a statement
                      needs.
    analysis          Works out which rows of which tables a statement can depend on.
    search            Lets SQLite's own planner say which index ranges a statement reads.
    planner           Chooses by cost where each part of a statement runs, and which rows move.
    execute           Gets the rows: by key, by searching indexes, or by running a plan's fragments.
    matview           Defines materialized views, and computes what a row's change does to a group.
    write             Turns INSERT, UPDATE, DELETE and changes of schema into the writes of a
                      transaction.
    rebuild           Computes unique values and materialized views afresh, in the background.
    export            Reads tables in bulk, for backups, Dask and watchers.
    commands          Runs PRAGMA, VACUUM and the statements on savepoints.
    services          Holds the pools and caches that statements share.
    write_runner      Runs a write together with its triggers.
    statement_runner  Runs one attempt at one statement.
    tracking_runner   Does the same, and names the rows that it showed or overwrote.
    describing_runner Compiles a statement for its columns, and does not run it.
    databases         Runs a statement on the temporary or attached databases that it names.
    engine            Is the rest of a node's way in.
"""
