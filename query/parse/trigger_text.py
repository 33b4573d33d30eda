"""Cuts a CREATE TRIGGER that SQLite has stored into its condition and its statements."""

from collections.abc import Iterable, Iterator

from quorlite.query.parse.tokens import Tokens, source_text, split, tokenize, walk

_EVENTS = ("DELETE", "INSERT", "UPDATE")
_VERBS = (*_EVENTS, "REPLACE", "SELECT", "VALUES", "WITH")


class TriggerText:
    """Holds a trigger's parts as text. Its WHEN is given as a SELECT of that one value."""

    def __init__(self, sql: str) -> None:
        head, *rest, _ = split(tokenize(sql), lambda token: token.word == ";")
        on = next(place for place, token in enumerate(head) if token.keyword == "ON")
        begin = next(
            place
            for place in range(on + 2, len(head))
            if head[place].word == "BEGIN" and head[place + 1].word in _VERBS
        )
        when = next((place for place in range(on, begin) if head[place].keyword == "WHEN"), begin)
        # This says when it fires, as in BEFORE UPDATE OF a ON t.
        self.timing = source_text(sql, head[3:when])
        self.is_before_insert = [t.word for t in head[3:on]] in (["INSERT"], ["BEFORE", "INSERT"])
        self.is_instead = head[3].word == "INSTEAD"
        self.condition = when < begin and f"SELECT ({source_text(sql, head[when + 1 : begin])})"
        self.statements = [source_text(sql, each) for each in (head[begin + 1 :], *rest)]
        self._name = head[2].text

    @property
    def parts(self) -> list[str]:
        return [self.condition, *self.statements] if self.condition else self.statements

    def rewritten(self, condition: str | None, statements: Iterable[str]) -> str:
        """Return a CREATE TRIGGER that fires at the same moments, and has these parts."""
        when = f"WHEN ({condition})" if condition else ""
        body = "".join(f"{statement}\n;" for statement in statements)
        return f"CREATE TRIGGER main.{self._name} {self.timing} {when} BEGIN {body} END"


def row_references(tokens: Tokens) -> Iterator[Tokens]:
    """Yield the three tokens of each NEW.column and OLD.column."""
    flat = list(walk(tokens))
    for place in range(1, len(flat) - 1):
        is_row = flat[place].keyword == "." and flat[place - 1].name in ("new", "old")
        if is_row and not flat[place + 1].keyword and flat[place - 2].keyword != ".":
            yield flat[place - 1 : place + 2]
