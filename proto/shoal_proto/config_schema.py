"""The fields and aliases that the installed transformers declares for a model type's config.json.

They are read from the source of its config class, because importing that class takes seconds and imports torch.
"""

import ast
import functools
import importlib.util
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any


@dataclass(frozen=True)
class ConfigSchema:
    # By field name, in declaration order. A default that is not a literal is Ellipsis.
    defaults: dict[str, Any] = field(default_factory=dict)
    # The class's `attribute_map`: from an alias to the attribute that it reads and writes.
    aliases: dict[str, str] = field(default_factory=dict)


def resolve_aliases(config: dict[str, Any]) -> dict[str, Any]:
    """Returns `config` with each aliased value under all of its names, in nested configs too.

    If two names conflict, the later assignment wins. transformers assigns declared fields first, then other keys.
    """
    schema = read_config_schema(str(config.get("model_type")))
    resolved = {key: resolve_aliases(value) if _is_nested_config(value) else value for key, value in config.items()}
    assignment_order = [key for key in schema.defaults if key in config]
    assignment_order += [key for key in config if key not in schema.defaults]
    attributes = {schema.aliases.get(key, key): resolved[key] for key in assignment_order}
    return attributes | {alias: attributes[name] for alias, name in schema.aliases.items() if name in attributes}


@functools.cache
def read_config_schema(model_type: str) -> ConfigSchema:
    """Empty for a model type that transformers does not have."""
    mappings = _load_auto_mappings()
    if not (class_name := mappings.CONFIG_MAPPING_NAMES.get(model_type)):
        return ConfigSchema()
    package = mappings.SPECIAL_MODEL_TYPE_TO_MODULE_NAME.get(model_type, model_type.replace("-", "_"))
    schema = ConfigSchema()
    for path in (_get_models_directory() / package).glob("configuration_*.py"):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ClassDef) and node.name == class_name:
                schema = _parse_config_class(node)
    return schema


def _parse_config_class(node: ast.ClassDef) -> ConfigSchema:
    defaults, aliases = {}, {}
    for statement in node.body:
        match statement:
            case ast.Assign([ast.Name("attribute_map")], value) | ast.AnnAssign(ast.Name("attribute_map"), _, value):
                aliases = _evaluate_literal(value)
            case ast.AnnAssign(ast.Name(name), annotation, value) if "ClassVar" not in ast.unparse(annotation):
                defaults[name] = _evaluate_literal(value)
    return ConfigSchema(defaults, aliases)


def _evaluate_literal(expression: ast.expr | None) -> Any:
    try:
        return ast.literal_eval(expression) if expression else ...
    except ValueError:
        return ...


def _is_nested_config(value: object) -> bool:
    return isinstance(value, dict) and "model_type" in value


@functools.cache
def _load_auto_mappings() -> ModuleType:
    """This module holds only tables, so it can be executed without its package."""
    module = ModuleType("auto_mappings")
    SourceFileLoader(module.__name__, str(_get_models_directory() / "auto/auto_mappings.py")).exec_module(module)
    return module


def _get_models_directory() -> Path:
    spec = importlib.util.find_spec("transformers")
    assert spec and spec.origin, "transformers is not installed"
    return Path(spec.origin).with_name("models")
