"""The schemas that are read from transformers' source, against its imported config classes."""

import dataclasses
import json
import subprocess
import sys

import pytest
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.auto_mappings import CONFIG_MAPPING_NAMES

from shoal_proto.config_schema import ConfigSchema, read_config_schema, resolve_aliases
from shoal_proto.errors import StartupError
from shoal_proto.model import describe_model
from shoal_shard.families import FAMILIES


@pytest.mark.parametrize("model_type", [*FAMILIES, "gpt2", "dbrx", "openai-gpt"])
def test_a_schema_has_the_fields_and_aliases_of_the_class(model_type):
    config_class, schema = CONFIG_MAPPING[model_type], read_config_schema(model_type)
    inherited = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    defaults = {field.name: field.default for field in dataclasses.fields(config_class)}
    assert schema.aliases == config_class.attribute_map
    assert schema.defaults.keys() - inherited == defaults.keys() - inherited
    assert all(default in (..., defaults[name]) for name, default in schema.defaults.items())


@pytest.mark.slow
def test_the_aliases_of_every_model_type_are_read():
    for model_type in CONFIG_MAPPING_NAMES:
        assert read_config_schema(model_type).aliases == CONFIG_MAPPING[model_type].attribute_map, model_type


def test_an_unknown_model_type_has_an_empty_schema():
    assert read_config_schema("../novel") == ConfigSchema()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe", "ernie4_5_moe", "gpt2"])
def test_conflicting_names_resolve_as_in_transformers(model_type, reverse):
    names = [name for pair in CONFIG_MAPPING[model_type].attribute_map.items() for name in pair if "layers" not in name]
    config = {name: 8 * (index + 1) for index, name in enumerate(sorted(names, reverse=reverse))}
    expected, resolved = CONFIG_MAPPING[model_type](**config), resolve_aliases(config | {"model_type": model_type})
    assert {name: resolved[name] for name in names} == {name: getattr(expected, name) for name in names}


def test_aliases_are_resolved_without_importing_transformers():
    code = (
        "import sys; from shoal_proto.config_schema import resolve_aliases; "
        "config = resolve_aliases({'text_config': {'model_type': 'mixtral', 'num_experts': 3}}); "
        "print(config['text_config']['num_local_experts'], {'torch', 'transformers'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "3 set()\n"


@pytest.mark.parametrize(
    ("key", "value"), [("transformers_weights", "tuned.safetensors"), ("configuration_files", ["config.4.0.0.json"])]
)
def test_a_config_that_redirects_to_other_files_is_refused(tmp_path, key, value):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", key: value}))
    with pytest.raises(StartupError, match=key):
        describe_model(tmp_path)
