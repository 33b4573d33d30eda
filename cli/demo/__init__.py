"""Runs the story that `quorlite demo` tells, and checks its outcome.

Of the parts of `cli/`, it may import `common`, `formats`, `transfer`, `backup`, `importer`,
`exporter` and `shell`.
"""
