"""Options that several commands share."""

import click

from quorlite._urls import DEFAULT_URL
from quorlite.cli.file_layout import FORMATS_BY_SUFFIX

# The client reads the variable and holds the default, so both mean the same in Python.
url_option = click.option(
    "--url",
    metavar="URL",
    help=f"Nodes, separated by commas.  [default: $QUORLITE_URL or {DEFAULT_URL}]",
)

format_option = click.option(
    "--format",
    "file_format",
    type=click.Choice(sorted(set(FORMATS_BY_SUFFIX.values()))),
    help="[default: from the file's name]",
)
