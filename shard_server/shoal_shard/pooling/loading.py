"""From a launch's settings to a shard that embeds or classifies."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTextEncoding

from shoal_proto import shard_pb2 as pb
from shoal_proto.errors import StartupError
from shoal_proto.pooling import describe_pooling
from shoal_shard.check import KernelCheck
from shoal_shard.fallback.modules import load_modules, streamed
from shoal_shard.fallback.stored import StoredModules
from shoal_shard.memory import release_freed_memory
from shoal_shard.place import Place
from shoal_shard.pooling.classifying import Classifier
from shoal_shard.pooling.embedding import Embedder
from shoal_shard.pooling.encoder import Encoder, has_bert_layers
from shoal_shard.pooling.packing import Packer
from shoal_shard.pooling.runner import PoolingRunner
from shoal_shard.pooling.text import Body
from shoal_shard.pooling.trial import TRIAL_LENGTHS, Head, choose_forward, made_up_text, prepare_trial
from shoal_shard.slots import Capacity
from shoal_shard.stored import ModelFiles

# A pass runs Python between its kernels, so it needs more rows than a recorded step does to be efficient.
STEP_SCALE = 2


@dataclass(frozen=True)
class Pooler:
    runner: PoolingRunner
    info: pb.ShardInfo

    def new_runner(self, warmup: pb.WarmupRequest) -> PoolingRunner:
        return self.runner


def open_pooler(files: ModelFiles) -> StoredModules:
    if files.settings.kv_cache_dtype != "auto":
        raise StartupError(
            f"This model's task is {files.description.task}, which has no KV cache. Omit --kv-cache-dtype."
        )
    if files.description.task == "embed":
        # sentence-transformers does not use BERT's own pooler, and some checkpoints lack it.
        return StoredModules(files, [AutoModelForTextEncoding, AutoModel], without=["pooler"])
    # A reward model's own code may offer its class as the plain model.
    config = files.description.config
    is_plain = str(config.get("auto_map", {}).get("AutoModel")).endswith(f".{config['architectures'][0]}")
    return StoredModules(files, [AutoModel if is_plain else AutoModelForSequenceClassification])


def load_pooler(stored: StoredModules, place: Place) -> Pooler:
    files, settings, backend = stored.files, stored.files.settings, place.backend
    embeds, pooling = files.description.task == "embed", describe_pooling(files.folder, files.description)
    max_tokens = pooling.input_limit(settings)
    step_tokens = settings.max_batch_prefill_tokens or STEP_SCALE * backend.step_rows
    capacity = Capacity(settings.max_batch_size, max(step_tokens, max_tokens), max_tokens)

    def head_of(model: Any) -> Head:
        return Embedder(model, pooling, Path(files.folder), files.device) if embeds else Classifier(model, files.device)

    narrowest_dtype = torch.float8_e4m3fn if settings.activation_dtype == "fp8" else place.dtype
    trial = prepare_trial(head_of(streamed(stored)), max_tokens, narrowest_dtype)
    if not embeds and trial.result.shape != (len(pooling.labels),):
        shape, count = list(trial.result.shape), len(pooling.labels)
        raise StartupError(f"The model gives logits of shape {shape} for a text, but its config has {count} labels.")
    modules = load_modules(stored, place, _own_attention(stored))
    head = head_of(modules.model)

    def new_body() -> Body:
        if place.group.size == 1 and has_bert_layers(head.base):
            return Encoder(head.base, backend, max_tokens, max(capacity.step_tokens, sum(TRIAL_LENGTHS)))
        return Packer(head.base, modules.heads, backend)

    with KernelCheck(place, capacity).watching():
        forward = choose_forward(trial, head, new_body, is_quiet=place.group.rank > 0)
    release_freed_memory()

    # On a CPU, the longest text of a large model could take minutes.
    warming_tokens = min(max_tokens, step_tokens) if files.device.type == "cpu" else max_tokens
    runner = PoolingRunner(forward, backend, made_up_text(stored.config.get_text_config(), warming_tokens))
    sizes = {"max_step_tokens": capacity.step_tokens, "mixed_prompt_tokens": step_tokens}
    return Pooler(runner, place.info(stored, weight_bytes=modules.nbytes, output_width=trial.result.numel(), **sizes))


def _own_attention(stored: StoredModules) -> str:
    """For a model that cannot be packed. `sdpa` needs less memory, but leaves out soft-capping."""
    is_capped = getattr(stored.config.get_text_config(), "attn_logit_softcapping", None)
    return "sdpa" if stored.skeleton._supports_sdpa and not is_capped else "eager"
