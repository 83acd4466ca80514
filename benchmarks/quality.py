"""Measure what quantization costs and saves: the distance from float32, the bytes of weights, and the time to load.

    python benchmarks/quality.py [--model ID] [--backend NAME] [--token-count N] [FORM...]

A form is `dense`, a value of --quantize, `w8a8` (fp8 activations), `kv8` (an fp8 KV cache) or `w8a8-kv8`. The distance
is the mean KL divergence of shoal's next-token distributions from those of transformers in float32, over the first
1,024 tokens, by default, of two texts from Python's standard library.
"""

import argparse
import inspect
import json
import shlex
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shoal_launcher.download import resolve_model
from shoal_proto.settings import Settings

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from stepper import Stepper, mean_kl

FORM_SETTINGS = {
    "dense": {},
    "w8a8": {"activation_dtype": "fp8"},
    "kv8": {"kv_cache_dtype": "fp8"},
    "w8a8-kv8": {"activation_dtype": "fp8", "kv_cache_dtype": "fp8"},
}
TEXTS = {"prose": topics["import"], "code": inspect.getsource(shlex)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--token-count", type=int, default=1024)
    parser.add_argument("forms", nargs="*", default=["dense", "int8", "int4"])
    arguments = parser.parse_args()

    folder = resolve_model(Settings(model_id=arguments.model))
    file_bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = {name: tokenizer(text).input_ids[: arguments.token_count] for name, text in TEXTS.items()}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    expected = {name: model(torch.tensor([ids])).logits[0] for name, ids in tokens.items()}
    del model

    for form in arguments.forms:
        load_times_s, distances = [], {}
        for name, ids in tokens.items():
            started = time.perf_counter()
            stepper = Stepper(folder, backend=arguments.backend, **FORM_SETTINGS.get(form, {"quantize": form}))
            load_times_s.append(time.perf_counter() - started)
            distances[f"kl_{name}"] = round(mean_kl(expected[name], stepper.logits(ids)), 4)
        weight_bytes = stepper.shard.info.weight_bytes
        result = {
            "form": form,
            "weights_mb": round(weight_bytes / 1e6, 1),
            "percent_of_files": round(100 * weight_bytes / file_bytes, 1),
            "load_s": round(min(load_times_s), 2),
        }
        print(json.dumps(result | distances), flush=True)


if __name__ == "__main__":
    main()
