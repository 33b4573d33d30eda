"""Declares each command's options, and calls the packages that do the work.

Of the parts of `cli/`, it may import `common`, `formats`, `transfer`, `backup`, `importer`,
`exporter`, `shell` and `demo`.
"""
