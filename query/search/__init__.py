"""Lets SQLite's own planner say which rows and index ranges a statement reads.

Each table is shown to SQLite as a virtual table that offers the real indexes. A cursor never waits
for the network. What has not been fetched reads as empty and is noted, and `execute/searcher.py`
fetches it and runs the statement again, until a run misses nothing.

    compile         Prepares a statement to be run this way. Start here.
    rewriting       Adapts its text to the virtual tables, and splits a write into two statements.
    triggers        Does the same for the statements of triggers.
    planner         Has SQLite plan such text, with every index on offer.
    pushdown        Repeats conditions inside the views and subqueries that they test.
    membership      Turns an IN over a whole column into lookups.
    expressions     Replaces an index's expressions by hidden columns, which SQLite can search by.
    exceptions      Lists the statements whose meaning a virtual table would change.
    bytecode        Reads SQLite's program, to learn which loops can stop early.
    database        Is the scratch database that has the virtual tables.
    virtual_tables  Answers SQLite's calls.
    columns         Lists a virtual table's columns.
    access          Chooses an index for some constraints.
    bounds          Turns the constraints' values into ranges of that index.
    known_rows      Holds what has been fetched, and what one run used and missed.

Of the parts of `query/`, it may import `parse`, `schema`, `scratch` and `analysis`.
"""
