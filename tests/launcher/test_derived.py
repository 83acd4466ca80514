"""Checkpoints that are converted or changed on the way in, against what transformers saved."""

import codecs
import datetime
import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from server import launching, wait_for, wait_until_gone
from stepper import Stepper
from tiny_models import save_tiny_llama
from tiny_transformers import save_tiny_llava
from transformers import AutoProcessor, AutoTokenizer

from shoal_launcher import derived
from shoal_launcher.convert import convert
from shoal_launcher.download import resolve_model
from shoal_proto.errors import StartupError
from shoal_proto.model import describe_model
from shoal_proto.settings import Settings

TOKENS = list(range(1, 60))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def conversions(monkeypatch):
    """Converts in this process, which has torch loaded already, and lists what was converted."""
    entries = []
    monkeypatch.setattr(derived, "_convert", lambda entry, target: (entries.append(entry), convert(entry, target)))
    return entries


@pytest.fixture
def bin_file(model_folder):
    (model_folder / "model.safetensors").unlink()
    torch.save({"a": torch.ones(2)}, model_folder / "pytorch_model.bin")
    return model_folder / "pytorch_model.bin"


def resolve(folder, **settings):
    return resolve_model(Settings(model_id=str(folder), **settings))


def edit_config(folder, **changes):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


def assert_logits(folder, model):
    expected = model(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(Stepper(folder, backend="reference").logits(TOKENS), expected, atol=2e-4, rtol=0)


READS_OLD_FORMAT = pytest.mark.skipif(torch.__version__ >= "2.15", reason="this torch reads only zip files safely")


@pytest.mark.parametrize(
    ("num_files", "is_zip"), [(1, True), pytest.param(1, False, marks=READS_OLD_FORMAT), (3, True)]
)
def test_a_tied_model_in_bin_files_gives_transformers_logits(model_folder, conversions, num_files, is_zip):
    model = save_tiny_llama(model_folder, tie_word_embeddings=True)
    (model_folder / "model.safetensors").unlink()
    tensors = model.state_dict()
    files = {
        name: f"part-{n % num_files}.bin" if num_files > 1 else "pytorch_model.bin" for n, name in enumerate(tensors)
    }
    for file in set(files.values()):
        part = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        torch.save(part, model_folder / file, _use_new_zipfile_serialization=is_zip)
    if num_files > 1:
        (model_folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    before = sorted(model_folder.iterdir())

    folder = resolve(model_folder)
    assert_logits(folder, model)
    assert {name for file in folder.glob("*.safetensors") for name in load_file(file)} == tensors.keys()
    assert sorted(model_folder.iterdir()) == before


def test_views_keep_their_values_and_precision(bin_file, conversions):
    whole = torch.arange(12, dtype=torch.bfloat16).view(3, 4)
    tensors = {"turned": whole.T, "whole": whole, "row": whole[1], "spread": torch.arange(3).expand(2, 3)}
    torch.save(tensors | {"step": 7}, bin_file)
    torch.testing.assert_close(load_file(resolve(bin_file.parent) / "model.safetensors"), tensors, atol=0, rtol=0)


def test_a_file_is_converted_once_and_again_when_it_changes(bin_file, conversions, cache):
    assert resolve(bin_file.parent) == resolve(bin_file.parent)
    assert len(conversions) == 1

    torch.save({"a": torch.zeros(2)}, bin_file)
    os.utime(bin_file, (1, 1))
    assert load_file(resolve(bin_file.parent) / "model.safetensors")["a"].tolist() == [0, 0]
    assert len(list(cache.glob("shoal/converted/**/*.safetensors"))) == 1


def test_a_dense_module_is_converted_too(model_folder, conversions):
    modules = [{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}]
    (model_folder / "modules.json").write_text(json.dumps(modules))
    (model_folder / "2_Dense").mkdir()
    (model_folder / "2_Dense/config.json").write_text("{}")
    torch.save({"linear.weight": torch.ones(1)}, model_folder / "2_Dense/pytorch_model.bin")
    dense = resolve(model_folder) / "2_Dense"
    assert load_file(dense / "model.safetensors").keys() == {"linear.weight"}
    assert (dense / "config.json").is_file()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-40]), "is damaged"),
        (lambda file: file.write_bytes(b""), "is damaged"),
        (lambda file: torch.save({"a": torch.ones(1), "b": datetime.date(2020, 1, 1)}, file), "will not unpickle"),
        (lambda file: torch.save([torch.ones(1)], file), "not a dictionary"),
    ],
)
def test_a_bad_file_is_named_and_leaves_nothing(bin_file, conversions, cache, damage, message):
    damage(bin_file)
    with pytest.raises(StartupError, match=f"pytorch_model.bin.*{message}"):
        resolve(bin_file.parent)
    assert not list(cache.glob("shoal/converted/*/*"))


def test_a_cache_that_cannot_be_written_names_the_remedy(bin_file, cache):
    cache.touch()
    with pytest.raises(StartupError, match="XDG_CACHE_HOME"):
        resolve(bin_file.parent)


def test_a_killed_conversion_is_done_again_by_a_launcher_without_torch(bin_file, cache):
    with launching(model=bin_file.parent) as server:
        converters = wait_for(server.children)
        server.process.kill()
        wait_until_gone(converters)
    assert len(list(cache.glob("shoal/converted/*/*"))) == 1

    script = "import sys, shoal_launcher.cli as cli\ntry: cli.main()\nfinally: assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, "--model-id", bin_file.parent, "--download-only"]
    folder = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
    assert load_file(f"{folder}/model.safetensors")["a"].tolist() == [1, 1]
    assert len(list(cache.glob("shoal/converted/*/*"))) == 1


def test_other_weights_are_never_made_up_from_the_models_own(model_folder, tmp_path):
    with pytest.raises(StartupError, match="elsewhere lacks weights"):
        resolve(model_folder, weights_cache_override=str(tmp_path / "elsewhere"))


@pytest.mark.parametrize(("kind", "is_old_layout"), [("linear", False), ("linear", True), ("yarn", False)])
def test_a_rope_factor_gives_the_model_that_transformers_builds_with_it(model_folder, tmp_path, kind, is_old_layout):
    rope = {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0}
    rope |= {"original_max_position_embeddings": 512} if kind == "yarn" else {}
    expected = save_tiny_llama(tmp_path / "scaled", rope_parameters=rope, max_position_embeddings=2048)
    save_tiny_llama(model_folder, rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    if is_old_layout:
        edit_config(model_folder, rope_parameters=None, rope_scaling=None, rope_theta=500.0)
    folder = resolve(model_folder, rope_scaling=kind, rope_factor=4)
    assert describe_model(folder).context_tokens == 2048
    assert_logits(folder, expected)


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({}, {"rope_factor": 2}, "has none"),
        ({"rope_scaling": {"rope_type": "llama3"}}, {"rope_factor": 2}, "scaling of its own"),
        ({"rope_theta": 500}, {"rope_scaling": "yarn"}, "without --rope-factor"),
    ],
)
def test_rope_flags_that_cannot_apply_are_refused(model_folder, config, settings, message):
    edit_config(model_folder, **config)
    with pytest.raises(StartupError, match=message):
        resolve(model_folder, **settings)


def prepend_byte_order_marks(directory):
    for path in directory.rglob("*"):
        if path.suffix in (".json", ".jinja", ".txt"):
            path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())


def test_byte_order_marks_change_neither_the_logits_nor_the_processor(tmp_path):
    save_tiny_llava(directory := tmp_path / "model")
    (directory / "additional_chat_templates").mkdir()
    (directory / "additional_chat_templates/tool_use.jinja").write_text("tools")

    def load_model(path):
        processor = AutoProcessor.from_pretrained(path)
        logits = Stepper(path, backend="reference").logits(TOKENS)
        return processor.tokenizer("Hello").input_ids, processor.chat_template, logits.tolist()

    expected = load_model(directory)
    prepend_byte_order_marks(directory)
    assert load_model(resolve_model(Settings(model_id=str(directory)))) == expected
    assert (directory / "config.json").read_bytes().startswith(codecs.BOM_UTF8)


def test_a_byte_order_mark_is_not_part_of_the_first_token(model_folder):
    (model_folder / "tokenizer.json").unlink()
    (model_folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    (model_folder / "vocab.txt").write_text("hello\r\n[UNK]\r\n[CLS]\r\n[SEP]\r\n")
    prepend_byte_order_marks(model_folder)
    tokenizer = AutoTokenizer.from_pretrained(resolve_model(Settings(model_id=str(model_folder))))
    assert tokenizer("hello").input_ids == [2, 0, 3]
