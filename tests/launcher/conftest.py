import json

import pytest


@pytest.fixture
def model_files():
    """As much of a model as the launcher looks at."""
    config = {"model_type": "llama", "vocab_size": 8, "num_attention_heads": 4, "max_position_embeddings": 64}
    return {"config.json": json.dumps(config).encode(), "tokenizer.json": b"{}", "model.safetensors": b"w" * 4096}


@pytest.fixture
def model_folder(tmp_path, model_files):
    folder = tmp_path / "model"
    folder.mkdir()
    for name, content in model_files.items():
        (folder / name).write_bytes(content)
    return folder
