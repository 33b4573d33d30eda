"""Implements the `quorlite` command. It may import any other package.

Each of its parts imports only those listed before it.

    common    Holds what every command needs: errors, signals, the terminal and output files.
    formats   Reads and writes CSV, TSV and JSON, without knowing where the rows go.
    transfer  Moves tables between a cluster and a SQLite file, for backup, import and export.
    backup    Writes a backup from a cluster or from stopped nodes, and restores one.
    importer  Loads a text file or a SQLite database into a cluster.
    exporter  Writes tables, queries and keys to files.
    shell     Runs SQL and key commands from a prompt or a script.
    demo      Runs the story that `quorlite demo` tells, and checks its outcome.
    commands  Declares each command's options, and calls the packages that do the work.
    main      Is the entry point.
"""
