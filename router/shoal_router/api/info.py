"""What the server says about itself."""

import re
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from aiohttp import web

from shoal_proto.fingerprint import get_precision_overrides
from shoal_proto.settings import Settings
from shoal_proto.shard_pb2 import ShardInfo
from shoal_router.api.errors import HttpError
from shoal_router.api.route import Route, json_response
from shoal_router.service import Service
from shoal_router.thread_pools import THREADS_PER_CLASS

VERSION = version("shoal")
_PIPELINE_TAGS = {"generate": "text-generation", "embed": "feature-extraction", "classify": "text-classification"}
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def routes(service: Service, describe: Callable[[], dict[str, Any]]) -> list[Route]:
    async def health(*_: object) -> web.Response:
        if not service.engine.is_accepting:
            raise HttpError(503, "unhealthy", "healthcheck")
        return web.Response()

    async def live(*_: object) -> web.Response:
        return web.Response()

    async def metrics(*_: object) -> web.Response:
        return web.Response(body=service.engine.metrics.render(), headers={"Content-Type": _METRICS_TYPE})

    async def load_metrics(*_: object) -> web.Response:
        return web.Response(body=service.engine.metrics.render_load(), headers={"Content-Type": _METRICS_TYPE})

    async def worker_status(*_: object) -> web.Response:
        return json_response(service.observer.worker_status())

    async def info(*_: object) -> web.Response:
        return json_response(describe())

    return [
        Route("GET", "/health", "200 while requests are taken, and 503 while stopping", health, is_open=True),
        Route("GET", "/ping", "The same as /health", health, is_open=True),
        Route("GET", "/", "The same as /health", health, is_open=True),
        Route("GET", "/live", "200 while the router runs", live, is_open=True),
        Route("GET", "/metrics", "Prometheus metrics", metrics, is_open=True),
        Route("GET", "/metrics/load", "The few of them that a balancer polls", load_metrics, is_open=True),
        Route("GET", "/worker_status", "The load, and each open request's phase and lengths", worker_status),
        Route("GET", "/info", "The model, the limits and the shards", info),
    ]


def served_name(settings: Settings) -> str:
    return settings.served_model_name or settings.model_id


def describe_server(service: Service, grpc_port: int) -> dict[str, Any]:
    """For HTTP and gRPC alike. Shards can be replaced, so the answer is not one to keep."""
    settings, model, capacity, shards = service.launch.settings, service.model, service.capacity, service.shards
    # The Hub's cache names a model's folder after its commit.
    folder = Path(service.launch.model_folder).name
    return {
        "model_id": settings.model_id,
        "model_sha": folder if re.fullmatch("[0-9a-f]{40}", folder) else None,
        "model_pipeline_tag": "image-text-to-text" if model.takes_images else _PIPELINE_TAGS[model.task],
        "max_concurrent_requests": capacity.max_sequences,
        "max_best_of": settings.max_best_of,
        "max_stop_sequences": settings.max_stop_sequences,
        "max_input_tokens": capacity.max_input_tokens,
        "max_total_tokens": capacity.max_total_tokens,
        "validation_workers": settings.validation_workers or THREADS_PER_CLASS,
        "max_client_batch_size": settings.max_client_batch_size,
        "router": "text-generation-router",
        "version": VERSION,
        "sha": None,
        "docker_label": None,
        "served_model_name": served_name(settings),
        "task": model.task,
        "model_impl": shards[0].model_impl,
        "generation_defaults": model.generation_defaults if settings.generation_defaults else {},
        "backend": shards[0].backend,
        "dtype": shards[0].dtype,
        **get_precision_overrides(settings),
        "runtime": _runtime(shards, settings),
        "grpc_port": grpc_port,
        "kv_cache_tokens": capacity.cache_tokens,
        "kv_cache_bytes": capacity.cache_bytes,
        "shards": [
            {"rank": shard.rank, "pid": shard.pid, "device": shard.device, "weight_bytes": shard.weight_bytes}
            for shard in shards
        ],
    }


def _runtime(shards: list[ShardInfo], settings: Settings) -> str:
    """The device, the degrees of tensor, pipeline and expert parallelism, and any quantized bits."""
    first = shards[0]
    layout = f"TP{len(shards)}_PP1_EP{len(shards) if first.expert_parallel else 1}"
    activation_bits = 8 if settings.activation_dtype == "fp8" else 32 if first.dtype == "float32" else 16
    precision = f"_W{first.quantized_bits}A{activation_bits}" if first.quantized_bits else ""
    precision += "" if settings.kv_cache_dtype == "auto" else "_KV8"
    return f"{first.device.partition(':')[0].upper()}_{layout}{precision}"
