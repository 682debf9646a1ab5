"""The OpenAPI document, made from the operations' types."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Any, get_type_hints

import msgspec

PROBLEM = "application/problem+json"
_REFERENCE = "#/components/schemas/{name}"
_IN_PATH = {"in": "path", "required": True, "schema": {"type": "string"}}


class Problem(msgspec.Struct):
    title: str
    status: int
    detail: str


@dataclass(frozen=True)
class Operation:
    """`run` takes what was `given`, the query or the body, and then the path's `id`."""

    method: str
    path: str
    run: Callable[..., object]
    status: int = 200

    @property
    def name(self) -> str:
        return self.run.__name__

    @cached_property
    def given(self) -> Any:
        return get_type_hints(self.run)["given"]

    @property
    def result(self) -> Any:
        return get_type_hints(self.run)["return"]

    @property
    def has_body(self) -> bool:
        return self.method != "GET" and bool(self.given.__struct_fields__)


def document(operations: Sequence[Operation]) -> dict[str, Any]:
    bodies = [one.given for one in operations if one.has_body]
    types = [Problem, *bodies, *(one.result for one in operations)]
    references, schemas = msgspec.json.schema_components(
        types,
        ref_template=_REFERENCE,
        schema_hook=lambda _: {"type": "string", "format": "date-time"},
    )
    schema_of = dict(zip(types, references, strict=True))
    paths: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for one in operations:
        paths[one.path][one.method.lower()] = _entry(one, schema_of)
    tokens = {right: {"type": "http", "scheme": "bearer"} for right in ("read", "admin")}
    return {
        "openapi": "3.1.0",
        "info": {"title": "tellwhy inspector", "version": version("tellwhy")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": tokens},
    }


def _entry(operation: Operation, schema_of: dict[Any, Any]) -> dict[str, Any]:
    def holding(kind: Any, media_type: str = "application/json") -> dict[str, Any]:
        return {"content": {media_type: {"schema": schema_of[kind]}}}

    entry: dict[str, Any] = {
        "operationId": operation.name,
        "summary": operation.run.__doc__,
        "security": [{"read": []}, {}] if operation.method == "GET" else [{"admin": []}],
        "parameters": [
            {"name": name, **_IN_PATH} for name in re.findall(r"{(\w+)}", operation.path)
        ],
        "responses": {
            str(operation.status): {"description": "Done.", **holding(operation.result)},
            "default": {"description": "Refused.", **holding(Problem, PROBLEM)},
        },
    }
    if operation.has_body:
        entry["requestBody"] = {"required": True, **holding(operation.given)}
    else:
        (query,) = msgspec.json.schema_components([operation.given])[1].values()
        entry["parameters"] += [
            {"name": name, "in": "query", "required": name in query["required"], "schema": schema}
            for name, schema in query["properties"].items()
        ]
    return entry
