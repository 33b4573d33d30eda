"""Matches a name that the user or a table has with a file's spelling of it."""

from collections.abc import Collection


def heading_for(name: str, headings: Collection[str]) -> str | None:
    """Find the name itself, or else the only heading that differs from it just in case."""
    if name in headings:
        return name
    alike = [heading for heading in headings if heading.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None
