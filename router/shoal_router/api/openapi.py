"""The OpenAPI document, made from the route table and its bodies' types, and a page that shows it."""

import re
from functools import cache
from http import HTTPStatus
from importlib.resources import files
from typing import Any

import jinja2
import msgspec
from aiohttp import web

from shoal_router.api.info import VERSION
from shoal_router.api.route import Route, json_response

_PARAMETER = re.compile(r"\{(\w+)[^}]*\}")
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}


def routes(others: list[Route]) -> list[Route]:
    document = cache(lambda: openapi_document(others + own))

    @cache
    def page() -> str:
        template = files("shoal_router.api").joinpath("docs.html").read_text("utf-8")
        return jinja2.Environment(autoescape=True).from_string(template).render(document())

    async def get_document(*_: object) -> web.Response:
        return json_response(document())

    async def get_page(*_: object) -> web.Response:
        return web.Response(text=page(), content_type="text/html", headers=_PAGE_HEADERS)

    own = [
        Route("GET", "/docs", "These routes and their fields, as a page", get_page),
        Route("GET", "/openapi.json", "The same, as an OpenAPI document", get_document),
        Route("GET", "/api-doc/openapi.json", "That document, where TGI has it", get_document),
    ]
    return own


def openapi_document(table: list[Route]) -> dict[str, Any]:
    kinds = list(dict.fromkeys(kind for route in table for kind in _body_types(route)))
    references, schemas = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    reference_of = dict(zip(kinds, references, strict=True))
    for schema in schemas.values():
        fields = schema.get("properties", {})
        schema["properties"] = {name: field for name, field in fields.items() if not field.get("x-refused")}

    paths: dict[str, dict[str, object]] = {}
    for route in table:
        operation = _operation(route, [reference_of[kind] for kind in _body_types(route)])
        paths.setdefault(_PARAMETER.sub(r"{\1}", route.path), {})[route.method.lower()] = operation
    key = {"type": "http", "scheme": "bearer", "description": "Needed when the server has --api-key."}
    return {
        "openapi": "3.1.0",
        "info": {"title": "shoal", "version": VERSION},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": key}},
    }


def _operation(route: Route, bodies: list[dict[str, Any]]) -> dict[str, object]:
    operation: dict[str, object] = {
        "summary": route.summary,
        "security": [] if route.is_open else [{"key": []}],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in _PARAMETER.findall(route.path)
        ],
        "responses": {
            "200": {"description": HTTPStatus.OK.phrase},
            "4XX": {"description": "A refusal. The JSON body's `error` names the cause."},
            "5XX": {"description": "The server is stopping, or generation failed."},
        },
    }
    if bodies:
        schema = bodies[0] if len(bodies) == 1 else {"anyOf": bodies}
        operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
    return operation


def _body_types(route: Route) -> tuple[type, ...]:
    return route.body if isinstance(route.body, tuple) else (route.body,) if route.body else ()
