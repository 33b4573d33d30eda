import re
from importlib.metadata import version
from pathlib import Path

import click
import pytest

from quorlite.cli.main import main

MANUAL = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
INTRODUCTION, *_SECTIONS = re.split(r"^## `quorlite (\w+)`$", MANUAL, flags=re.MULTILINE)
SECTIONS = dict(zip(_SECTIONS[::2], _SECTIONS[1::2], strict=True))


def test_the_manual_has_a_section_for_each_command():
    assert SECTIONS.keys() == main.commands.keys()


@pytest.mark.parametrize("name", [None, *main.commands])
def test_the_manual_names_every_option(name):
    command, text = (main.commands[name], SECTIONS[name]) if name else (main, INTRODUCTION)
    parts = [command, *getattr(command, "commands", {}).values()] if name else [main]
    options = {
        option.opts[0]
        for part in parts
        for option in part.params
        if isinstance(option, click.Option) and not option.hidden
    }
    assert options - set(re.findall(r"--[a-z-]+", text)) <= {"--url", "--token", "--ca-file"}


def test_version(cli):
    assert cli.succeeds("--version") == f"quorlite {version('quorlite')}\n"
