"""Where one shard loads a model: its back end, its group, its precision and its memory."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shoal_kernels.backend import Backend
from shoal_kernels.reference import ReferenceBackend
from shoal_proto import shard_pb2 as pb
from shoal_proto.errors import StartupError
from shoal_proto.launch import Launch
from shoal_shard.devices import Devices, check_fp8_support, require_triton
from shoal_shard.group import Group, join_group
from shoal_shard.memory import GpuMemory, HostMemory
from shoal_shard.quantization.plan import Plan
from shoal_shard.stored import StoredModel
from shoal_shard.weights import Weights

log = logging.getLogger(__name__)
MIN_LOAD_THREADS = 2


@dataclass(frozen=True)
class Place:
    launch: Launch
    backend: Backend
    group: Group
    # Of the weights, and by default of the KV cache.
    dtype: torch.dtype
    memory: HostMemory | GpuMemory

    @property
    def cache_dtype(self) -> torch.dtype:
        return self.dtype if self.launch.settings.kv_cache_dtype == "auto" else torch.float8_e4m3fn

    @property
    def load_threads(self) -> int:
        # Dummy weights are made on the device, where each thread's would take room.
        is_dummy = self.launch.settings.load_format == "dummy"
        return 1 if is_dummy else max(MIN_LOAD_THREADS, self.launch.threads_per_shard)

    def weights(self, plan: Plan) -> Weights:
        return Weights(plan, self.backend, self.dtype, self.load_threads)

    def info(self, stored: StoredModel, **sizes: Any) -> pb.ShardInfo:
        return pb.ShardInfo(
            rank=self.group.rank,
            pid=os.getpid(),
            device=str(self.backend.device),
            backend=self.backend.name,
            dtype=str(self.dtype).removeprefix("torch."),
            model_impl=stored.implementation,
            expert_parallel=self.launch.settings.expert_parallel and stored.has_experts,
            quantized_bits=stored.plan.bits,
            max_slots=self.launch.settings.max_batch_size,
            **sizes,
        )


def take_place(launch: Launch, rank: int, devices: Devices, models: Sequence[StoredModel]) -> Place:
    """For a served model, and any that drafts for it. It waits for the other ranks."""
    settings, served = launch.settings, models[0]
    dtype = served.plan.stored_dtype() if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if rank == 0 and (served.plan.bits or settings.quantize):
        log.info("%s", served.plan.describe())
    memory = HostMemory(launch) if devices.own.type == "cpu" else GpuMemory(launch, devices.own, devices.num_sharing)
    memory.check_fit(sum(model.model_bytes(dtype) for model in models))
    backend = _new_backend(launch, devices, dtype, served.query_group)
    return Place(launch, backend, join_group(launch, rank, backend, devices.are_own_gpus), dtype, memory)


def _new_backend(launch: Launch, devices: Devices, dtype: torch.dtype, query_group: int) -> Backend:
    device = devices.own
    name = device.type if launch.settings.backend == "auto" else launch.settings.backend
    check_fp8_support(launch.settings, name, device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if name == "reference":
        torch.set_num_threads(launch.threads_per_shard)
        return ReferenceBackend(device)

    # The kernels bring their own threads, and torch's would spin beside them.
    torch.set_num_threads(1)
    if name == "cuda":
        require_triton(device, dtype)
        from shoal_kernels import cuda

        # A graph can hold NCCL's collectives, but not gloo's, which pass through the host.
        card = cuda.open_card(device, graphs=devices.are_own_gpus and launch.settings.cuda_graphs != "0")
        return cuda.CudaBackend(card, dtype, query_group)

    from shoal_kernels import cpu

    if not cpu.target.SUPPORTED:
        raise StartupError("The CPU kernels need AVX2 or NEON, which this processor lacks. Use --backend reference.")
    return cpu.CpuBackend(dtype, launch.threads_per_shard)
