"""Holds what the shell keeps from one entry to the next."""

from dataclasses import dataclass, field
from pathlib import Path

import click

from quorlite._blocking.session import SqlSession
from quorlite.cli.common.terminal import printable


class ShellError(Exception):
    """The shell itself refuses an entry. The message is a sentence."""


class Quit(Exception):
    """Unwinds whatever scripts are being read."""


@dataclass
class Shell:
    """Holds the session and the settings of one run of the shell."""

    session: SqlSession
    mode: str
    # If this is set, BEGIN and COMMIT are ignored.
    autocommit: bool
    # If this is set, the ttls in a dump or an imported file count from now.
    ttl_from_now: bool = False
    timer: bool = False
    # These are the files that `.read` is in the middle of.
    reading: list[Path] = field(default_factory=list)
    interactive: bool = False

    @property
    def at_prompt(self) -> bool:
        return self.interactive and not self.reading

    def remark(self, sentence: str) -> None:
        """Tell a person at the prompt what was done. A script prints only its rows."""
        if self.at_prompt:
            click.secho(printable(sentence), dim=True, err=True)
