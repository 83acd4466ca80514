"""From a launch's settings to a loaded shard: its slice of the model, and the room left for pages."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import msgspec
import torch

from shoal_kernels.backend import PAGE_TOKENS
from shoal_proto import shard_pb2 as pb
from shoal_proto.errors import StartupError
from shoal_proto.launch import Launch
from shoal_shard.check import KernelCheck
from shoal_shard.decoder import Decoder
from shoal_shard.devices import Devices, choose_devices
from shoal_shard.forward import Model
from shoal_shard.group import Bulletin
from shoal_shard.memory import asked_cache_bytes, explained_lack_of_memory, release_freed_memory
from shoal_shard.native import NativeModel, why_not_native
from shoal_shard.place import Place, take_place
from shoal_shard.runner import Runner
from shoal_shard.slots import Capacity
from shoal_shard.speculation.low_bit import start_low_bit_copy
from shoal_shard.speculation.sources import Sources
from shoal_shard.stored import ModelFiles, StoredModel

if TYPE_CHECKING:
    from shoal_shard.pooling import Pooler

log = logging.getLogger(__name__)
CACHE_SHARE = 0.75
# For --speculate auto, which seldom finds more worth their rows.
MAX_DRAFTS = 23


class StoredGenerator(StoredModel, Protocol):
    def load(self, place: Place, capacity: Capacity) -> Model: ...


@dataclass(frozen=True)
class Shard:
    model: Model
    capacity: Capacity
    sources: Sources | None
    info: pb.ShardInfo

    def new_runner(self, warmup: pb.WarmupRequest) -> Runner:
        vocabulary = warmup.vocabulary if warmup.HasField("vocabulary") else None
        return Runner(self.model, self.capacity, warmup.num_pages, self.sources, vocabulary)


@explained_lack_of_memory()
def load_shard(launch: Launch, rank: int) -> "Shard | Pooler":
    settings = launch.settings
    devices = Devices(choose_devices(settings), settings.local_ranks.index(rank))
    files = ModelFiles.open(launch.model_folder, settings, devices.own)
    if files.description.task == "generate":
        stored = [_open_generator(files, rank)]
        if launch.draft_folder:
            drafting = msgspec.structs.replace(
                settings, quantize_ignore=(), activation_dtype="auto", model_impl="auto", model_family=None
            )
            stored.append(_open_generator(ModelFiles.open(launch.draft_folder, drafting, devices.own), rank))
        return _load_generator(files, stored, take_place(launch, rank, devices, stored))

    if settings.model_impl == "native" or settings.model_family:
        raise StartupError(
            f"This model's task is {files.description.task}, and native families only generate. "
            "Leave out --model-impl and --model-family."
        )
    from shoal_shard.pooling import load_pooler, open_pooler

    modules = open_pooler(files)
    return load_pooler(modules, take_place(launch, rank, devices, [modules]))


def _open_generator(files: ModelFiles, rank: int) -> StoredGenerator:
    if not (reason := why_not_native(files)):
        return NativeModel(files)
    # Only now, since transformers takes seconds to import.
    from shoal_shard.fallback.loading import GeneratingModules

    stored = GeneratingModules(files)
    if rank == 0:
        log.info("Running transformers' %s over shoal's kernels: %s", type(stored.skeleton).__name__, reason)
    return stored


def _load_generator(files: ModelFiles, stored: list[StoredGenerator], place: Place) -> Shard:
    """`stored` is the served model, then any draft model."""
    settings, backend = files.settings, place.backend
    capacity = Capacity(
        slots=settings.max_batch_size,
        step_tokens=settings.max_batch_prefill_tokens or backend.step_rows,
        length=files.description.max_length(settings.max_total_tokens),
    )
    check = KernelCheck(place, capacity)
    with check.watching():
        models = [each.load(place, capacity) for each in stored]
    check.try_steps(models)
    model, draft_model = models[0], models[1] if len(models) > 1 else None

    def measure_room(held_bytes: int) -> int:
        return place.memory.room_bytes(model, capacity, held_bytes, files.description.takes_images)

    page_bytes, held_bytes = sum(each.page_bytes for each in models), sum(each.weight_bytes for each in models)
    room_bytes, asked_bytes = measure_room(held_bytes), asked_cache_bytes(place.launch)
    sources = None
    if settings.speculate:
        sources = Sources(Bulletin(backend, place.group, capacity.slots + 3), settings.speculate == "auto", draft_model)
        # Checking a draft reads further experts, which costs about what a copy's draft would save.
        copy_pays = sources.adaptive and backend.name != "reference" and not stored[0].has_experts
        if copy_pays and not stored[0].plan.bits and isinstance(model, Decoder):
            # Unless its size is given, the cache keeps most of the room, and enough for one whole context.
            cache_bytes = asked_bytes or max(room_bytes * CACHE_SHARE, page_bytes * capacity.length / PAGE_TOKENS)
            held_bytes += start_low_bit_copy(files, place, model, sources, room_bytes - cache_bytes)
            if sources.low_bit_copy and sources.low_bit_copy.done():
                check.try_steps([sources.low_bit_copy.result()])
            # Measured again, since on a GPU the copy also leaves gaps between its matrices.
            room_bytes = measure_room(held_bytes)
    release_freed_memory()

    info = place.info(
        stored[0],
        weight_bytes=model.weight_bytes,
        draft_bytes=held_bytes - model.weight_bytes,
        page_tokens=PAGE_TOKENS,
        page_bytes=page_bytes,
        max_pages=min((room_bytes if asked_bytes is None else asked_bytes) // page_bytes, torch.iinfo(torch.int32).max),
        max_step_tokens=capacity.step_tokens,
        max_drafts=MAX_DRAFTS if settings.speculate == "auto" else settings.speculate,
        mixed_prompt_tokens=settings.max_batch_prefill_tokens or model.busy_rows,
    )
    return Shard(model, capacity, sources, info)
