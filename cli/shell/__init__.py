"""Runs SQL and key commands from a prompt or a script.

Of the parts of `cli/`, it may import `common`, `formats`, `transfer`, `backup`, `importer` and
`exporter`.
"""
