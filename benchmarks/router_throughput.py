"""Measure the host's work around the kernels: the router's throughput, and the CPU time of one user's decode step.

    python benchmarks/router_throughput.py [--modes saturated paced single] [--checkout DIRECTORY]

saturated  256 streams, and a fake shard that replies at once.
paced      The same, with a pause in each step, so that each token is one write. The baselines are bare aiohttp and
           gRPC servers that write one constant event for each token.
single     One stream, and the real shard server and runner around a model that launches no kernel.

The router is the real one, in its own process. CPU times cover all threads, from when every stream has its first token.
"""

import argparse
import asyncio
import json
import os
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import aiohttp
import grpc
import psutil
import uvloop
from aiohttp import web

from shoal_proto import public_pb2
from shoal_proto import shard_pb2 as pb
from shoal_proto.launch import Launch

PACKAGE_DIRECTORIES = "client", "kernels", "launcher", "proto", "router", "shard_server"
MODES, PROTOCOLS = ("saturated", "paced", "single"), ("http", "grpc")
SPAWN = get_context("spawn")
PAGE_COUNT = 1 << 16
# The only token that is generated, and its text. Clients count the text, and parse nothing.
TOKEN_ID, TOKEN_TEXT = 905, " world"
MESSAGES = [{"role": "user", "content": "Why are there tides?"}]
HTTP_PATH, GRPC_SERVICE = "/v1/chat/completions", "shoal.v1.Shoal"


async def read_http_stream(session: aiohttp.ClientSession, port: int, token_count: int) -> AsyncIterator[bytes]:
    body = {"messages": MESSAGES, "max_tokens": token_count, "stream": True}
    async with session.post(f"http://127.0.0.1:{port}{HTTP_PATH}", json=body) as response:
        async for data in response.content.iter_any():
            yield data


def read_grpc_stream(channel: grpc.aio.Channel, token_count: int) -> AsyncIterator[bytes]:
    request = public_pb2.GenerateRequest(chat={"messages": MESSAGES}, options={"max_tokens": token_count})
    return channel.unary_stream(f"/{GRPC_SERVICE}/GenerateStream")(request.SerializeToString())


async def measure_streams(
    protocol: str, port: int, pids: dict[str, int], stream_count: int, token_count: int
) -> dict[str, float]:
    # A gRPC message has each token's text twice: in `text` and in `tokens`.
    text, copy_count = TOKEN_TEXT.encode(), 2 if protocol == "grpc" else 1
    received_tokens = received_events = started_streams = 0
    samples = []

    def take_sample() -> None:
        cpu_times_s = [sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids.values()]
        samples.append((received_tokens, received_events, time.perf_counter(), *cpu_times_s))

    async def consume_stream(stream: AsyncIterator[bytes]) -> None:
        nonlocal received_tokens, received_events, started_streams
        is_started = False
        async for data in stream:
            received_tokens += data.count(text) // copy_count
            received_events += 1 if protocol == "grpc" else data.count(b"data: {")
            if not is_started:
                is_started, started_streams = True, started_streams + 1
                if started_streams == stream_count:
                    take_sample()

    async with AsyncExitStack() as stack:
        if protocol == "grpc":
            channel = await stack.enter_async_context(grpc.aio.insecure_channel(f"127.0.0.1:{port}"))
            open_stream = partial(read_grpc_stream, channel)
        else:
            session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True)
            open_stream = partial(read_http_stream, await stack.enter_async_context(session), port)
        await asyncio.gather(*(consume_stream(open_stream(token_count)) for _ in range(stream_count)))
        take_sample()
    assert received_tokens == stream_count * token_count, f"Received {received_tokens} tokens."
    tokens, events, wall_s, *cpu_times_s = (end - start for start, end in zip(*samples, strict=True))
    result = {"tokens_per_s": round(tokens / wall_s), "tokens_per_event": round(tokens / events, 2)}
    return result | {
        f"{name}_us": round(1e6 * cpu_s / tokens, 1) for name, cpu_s in zip(pids, cpu_times_s, strict=True)
    }


def run_client(*arguments: Any) -> dict[str, float]:
    return uvloop.run(measure_streams(*arguments))


class InstantModel:
    """Gives each item of a step one token, from outputs that are serialized at admission."""

    def __init__(self) -> None:
        self.may_run = threading.Event()
        self._outputs: dict[int, Any] = {}

    def run(self, step: pb.Step) -> pb.StepReply:
        self.may_run.wait()
        for admission in step.admissions:
            output, last_output = (
                pb.StepReply(outputs=[{"slot": admission.slot, "tokens": [{"id": TOKEN_ID}], "finish": finish}])
                for finish in (pb.FINISH_NONE, pb.FINISH_LENGTH)
            )
            outputs = [output.SerializeToString()] * (admission.max_length - len(admission.tokens) - 1)
            self._outputs[admission.slot] = iter([*outputs, last_output.SerializeToString()])
        reply = pb.StepReply.FromString(b"".join([next(self._outputs[item.slot], b"") for item in step.items]))
        reply.number = step.number
        return reply


async def serve_baselines(send_ports: Callable[[dict[str, int]], None], token_count: int, step_s: float) -> None:
    """Every stream writes one constant event at each tick of a shared timer."""
    tick = asyncio.Event()
    # As long as the router's.
    http_event = b"data: {%b}\n\n" % TOKEN_TEXT.encode().ljust(280)
    completion = public_pb2.Completion(text=TOKEN_TEXT, tokens=[{"id": TOKEN_ID, "text": TOKEN_TEXT}])
    grpc_event = completion.SerializeToString()

    async def write_events(write: Callable[[bytes], Any], event: bytes) -> None:
        for _ in range(token_count):
            await tick.wait()
            await write(event)

    async def handle_http(request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await write_events(response.write, http_event)
        return response

    async def handle_grpc(_: bytes, context: Any) -> None:
        await write_events(context.write, grpc_event)

    application = web.Application()
    application.router.add_post(HTTP_PATH, handle_http)
    await (runner := web.AppRunner(application, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    handlers = {"GenerateStream": grpc.unary_stream_rpc_method_handler(handle_grpc)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(GRPC_SERVICE, handlers)])
    grpc_port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    send_ports({"http": runner.addresses[0][1], "grpc": grpc_port})
    while True:
        await asyncio.sleep(step_s)
        tick.set()
        tick.clear()


def run_baselines(*arguments: Any) -> None:
    uvloop.run(serve_baselines(*arguments))


def run_kernel_free_shard(launch: Launch, info: pb.ShardInfo, step_s: float) -> None:
    import torch

    from shoal_kernels.cpu import CpuBackend
    from shoal_shard.runner import Runner
    from shoal_shard.server import serve
    from shoal_shard.slots import Capacity

    def create_runner(warmup: pb.WarmupRequest) -> Runner:
        model: Any = SimpleNamespace(
            backend=CpuBackend(torch.bfloat16, 1),
            new_cache=lambda _: [],
            record=lambda *_: None,
            run=lambda *_: time.sleep(step_s),
        )
        runner = Runner(model, Capacity(info.max_slots, info.max_step_tokens, 8192), warmup.num_pages)
        runner.forward._choices.ids.fill_(TOKEN_ID)
        return runner

    shard: Any = SimpleNamespace(info=info, new_runner=create_runner)
    serve(shard, launch)


def start_process(stack: ExitStack, target: Callable[..., None], *arguments: Any) -> int:
    (process := SPAWN.Process(target=target, args=arguments)).start()
    stack.callback(process.kill)
    assert process.pid
    return process.pid


def build_shard_config(args: argparse.Namespace) -> dict[str, int]:
    token_limits = dict.fromkeys(["max_step_tokens", "mixed_prompt_tokens"], 1 << 16)
    return {"max_slots": args.streams, "max_pages": PAGE_COUNT, "max_drafts": 0} | token_limits


def print_result(mode: str, protocol: str, result: dict[str, float]) -> None:
    print(json.dumps({"mode": mode, "protocol": protocol} | result), flush=True)


def measure_batch(args: argparse.Namespace, clients: Executor, mode: str, token_count: int, step_s: float) -> None:
    from fake_server import FakeServer

    def count_sequences() -> float:
        metrics = server.metrics()
        return metrics["tgi_queue_size"] + metrics["tgi_batch_current_size"]

    with FakeServer([build_shard_config(args)], max_batch_size=args.streams) as server:
        model = InstantModel()
        server.model.run, server.shards[0].step_delay_s = model.run, step_s
        for protocol in args.protocols:
            port, pids = server.port if protocol == "http" else server.grpc_port, {"router": server.process.pid}
            model.may_run.clear()
            result = clients.submit(run_client, protocol, port, pids, args.streams, token_count)
            # Without this barrier, the first streams would finish before the last had connected.
            while not result.done() and count_sequences() < args.streams:
                time.sleep(0.5)
            model.may_run.set()
            print_result(mode, protocol, result.result())


def measure_baselines(args: argparse.Namespace, clients: Executor) -> None:
    with ExitStack() as stack:
        receiver, sender = SPAWN.Pipe(duplex=False)
        pids = {"baseline": start_process(stack, run_baselines, sender.send, args.paced_tokens, args.step_ms / 1000)}
        ports = receiver.recv()
        for protocol in args.protocols:
            result = clients.submit(run_client, protocol, ports[protocol], pids, args.streams, args.paced_tokens)
            print_result("paced", protocol, result.result())


def measure_single_stream(args: argparse.Namespace, clients: Executor) -> None:
    from fake_server import FakeServer
    from fake_shard import shard_info

    class KernelFreeServer(FakeServer):
        def start_shards(self, config: dict[str, int]) -> None:
            self.shards: list[Any] = []
            step_s = args.single_step_ms / 1000
            self.shard_pid = start_process(self, run_kernel_free_shard, self.launch, shard_info(**config), step_s)

    with KernelFreeServer([build_shard_config(args)]) as server:
        pids = {"router": server.process.pid, "shard": server.shard_pid}
        for protocol in args.protocols:
            port = server.port if protocol == "http" else server.grpc_port
            result = clients.submit(run_client, protocol, port, pids, 1, args.single_tokens)
            print_result("single", protocol, result.result())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--protocols", nargs="+", choices=PROTOCOLS, default=PROTOCOLS)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=1000, help="for each stream of `saturated`")
    parser.add_argument("--paced-tokens", type=int, default=200, help="for each stream of `paced`")
    parser.add_argument("--single-tokens", type=int, default=3000)
    parser.add_argument("--step-ms", type=float, default=40, help="the duration of a step of `paced`")
    parser.add_argument("--single-step-ms", type=float, default=2, help="the duration of a step of `single`")
    parser.add_argument("--checkout", type=Path, default=Path(__file__).parents[1], help="the source tree to measure")
    args = parser.parse_args()

    checkout = args.checkout.resolve()
    python_path = os.pathsep.join(str(checkout / name) for name in (*PACKAGE_DIRECTORIES, "tests/support"))
    if os.environ.get("PYTHONPATH") != python_path:
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONPATH": python_path})
    with ProcessPoolExecutor(1, SPAWN) as clients:
        if "saturated" in args.modes:
            measure_batch(args, clients, "saturated", args.tokens, 0)
        if "paced" in args.modes:
            measure_batch(args, clients, "paced", args.paced_tokens, args.step_ms / 1000)
            measure_baselines(args, clients)
        if "single" in args.modes:
            measure_single_stream(args, clients)


if __name__ == "__main__":
    main()
