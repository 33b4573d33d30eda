"""Describes pydantic's errors as part of one sentence."""

from pydantic import ValidationError


def describe(failure: ValidationError, within: str = "") -> str:
    # A misspelt name is both unknown and missing, and the first is the more helpful to hear.
    errors = failure.errors(include_url=False, include_input=False)
    error = next((error for error in errors if error["type"] == "extra_forbidden"), errors[0])
    place = ".".join(filter(None, [within, *(str(step)[:60] for step in error["loc"])]))
    if error["type"] == "extra_forbidden":
        return f"`{place}` is not a known field"
    if error["type"] == "missing":
        return f"`{place}` is missing"
    message = error["msg"].removeprefix("Value error, ")[:300]
    message = message[0].lower() + message[1:]
    return f"`{place}`: {message}" if place else message
