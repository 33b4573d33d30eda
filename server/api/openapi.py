"""Makes the OpenAPI document from the routes and their shapes."""

import re
from importlib.metadata import version
from typing import Any

from msgspec.json import schema_components
from pydantic.json_schema import models_json_schema

from quorlite.protocol import api
from quorlite.protocol.answers import Answer, Error
from quorlite.protocol.answers.data import RESULTS
from quorlite.protocol.operations import Model
from quorlite.server.api.headers import MAX_IDEMPOTENCY_KEY
from quorlite.server.api.route import NDJSON, Document, Lines, Route, StreamAnswer
from quorlite.server.api.routes import ROUTES
from quorlite.server.hrana.messages import Failure, Message

REFERENCE = "#/components/schemas/{model}"
# Hrana's structures are named apart, and ignore unknown fields.
HRANA_PREFIX = "Hrana"
_ON_HEAD = "Every GET is also a HEAD, which has the same status and headers and no body."
_STREAMED = {
    "description": (
        "If a statement asked for `stream` and its result is large. The first line is the usual "
        "answer. Each result there that has `streamed` has no `rows`: in its turn it takes "
        "`streamed.lines` of the later lines, each of which is a list of rows."
    )
}
_TOKEN_SCHEME = {
    "type": "http",
    "scheme": "bearer",
    "description": (
        "The cluster's token, or its read-only token. A missing or wrong one gets 401, and a write "
        "with the read-only one 403. A cluster on loopback may have none, and then asks for none."
    ),
}


def openapi_document() -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {}
    for route in ROUTES:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Quorlite", "version": version("quorlite"), "description": _ON_HEAD},
        "paths": paths,
        "components": {"schemas": _schemas(), "securitySchemes": {"token": _TOKEN_SCHEME}},
        "security": [{"token": []}],
    }


def _schemas() -> dict[str, Any]:
    """Describe the body of every request and of every answer."""
    bodies = {route.body: None for route in ROUTES if route.body and issubclass(route.body, Model)}
    _, requests = models_json_schema([(b, "validation") for b in bodies], ref_template=REFERENCE)
    shapes = [route.answer for route in ROUTES if issubclass(route.answer, Answer)]
    _, answers = schema_components(
        [Error, *RESULTS, *shapes], ref_template=REFERENCE.format(model="{name}")
    )
    for schema in answers.values():
        schema["additionalProperties"] = False
    return {**requests["$defs"], **answers, **_hrana_schemas()}


def _hrana_schemas() -> dict[str, Any]:
    shapes = (shape for route in ROUTES for shape in (route.body, route.answer))
    _, schemas = schema_components(
        [Failure, *(shape for shape in shapes if shape and issubclass(shape, Message))],
        ref_template=REFERENCE.format(model=HRANA_PREFIX + "{name}"),
    )
    return {HRANA_PREFIX + name: schema for name, schema in schemas.items()}


def _content(model: type) -> dict[str, Any]:
    if model is Lines:
        return {"content": {NDJSON: {}}}
    if model in (Document, StreamAnswer):
        return {"content": {"*/*": {}}}
    is_named = issubclass(model, Model | Answer | Message)
    name = (HRANA_PREFIX if issubclass(model, Message) else "") + model.__name__
    schema = {"$ref": REFERENCE.format(model=name)} if is_named else {}
    return {"content": {"application/json": {"schema": schema}}}


def _operation(route: Route) -> dict[str, Any]:
    text = {"type": "string", "minLength": 1}
    parameters: list[dict[str, Any]] = [
        {"name": name, "in": "path", "required": True, "schema": text}
        for name in re.findall(r"{(\w+)}", route.path)
    ]
    query = route.query.model_json_schema()
    for name, schema in query["properties"].items():
        # A query string has no null: an option is given or left out.
        given = schema.get("anyOf", [schema])[0]
        required = name in query.get("required", ())
        parameters.append({"name": name, "in": "query", "required": required, "schema": given})
    if route.takes_idempotency_key:
        key = text | {"maxLength": MAX_IDEMPOTENCY_KEY}
        parameters.append({"name": "Idempotency-Key", "in": "header", "schema": key})
    function = route.handler or route.on_host or route.on_stream
    assert function
    operation: dict[str, Any] = {
        "operationId": route.name or function.__name__.removesuffix("_of"),
        "summary": route.summary,
        "parameters": parameters,
        "responses": {
            "200": {"description": "Success", **_content(route.answer)},
            "default": {
                "description": "An error",
                **_content(Failure if route.on_stream else Error),
            },
        },
    }
    if route.may_stream:
        operation["responses"]["200"]["content"][NDJSON] = {"schema": _STREAMED}
    if route.takes_conditions:
        _add_conditions(route, operation)
    if route.public:
        operation["security"] = []
    elif not route.takes_read_token:
        operation["description"] = "Not for the read-only token."
    if route.body:
        optional = route.body in (api.Begin, api.Operations, api.Empty)
        operation["requestBody"] = {"required": not optional, **_content(route.body)}
    return operation


def _add_conditions(route: Route, operation: dict[str, Any]) -> None:
    text, responses = {"type": "string"}, operation["responses"]
    for name in ("If-Match", "If-None-Match"):
        operation["parameters"].append(
            {"name": name, "in": "header", "description": "* or a list of ETags", "schema": text}
        )
    responses["412"] = {"description": "A condition does not hold", **_content(Error)}
    tagged = {"headers": {"ETag": {"description": "The key's version, in quotes", "schema": text}}}
    if route.method != "DELETE":
        responses["200"] |= tagged
    if route.method == "GET":
        responses["304"] = {"description": "If-None-Match names the key's version", **tagged}
