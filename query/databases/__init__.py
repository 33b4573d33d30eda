"""Runs the statements of a connection that has temporary objects or attached databases.

`router` is the way in. It has `definitions` find the database that a change of schema is about, and
`attaching` change which databases there are.
"""
