"""One shard in this process: the time of each start-up stage, and each kernel's share of a step."""

import itertools
import time
from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile

from shoal_proto import shard_pb2 as pb
from shoal_proto.launch import Launch
from shoal_proto.settings import Settings
from shoal_shard.loading import load_shard

# Sequences, the new tokens of each, and the cached tokens of each.
STEPS = [(1, 1, 160), (1, 1, 8000), (32, 1, 1000), (256, 1, 190), (16, 128, 0), (1, 2048, 0), (1, 2048, 2048)]
REHEARSED_STEPS = [(1, 1, 3)]
REPEAT_COUNT = 6
PAGE_COUNT = 4096


def profile_steps(bench, model=None, steps=STEPS, **settings):
    name = model or bench.large_models[0]
    with bench.attempt(f"profiling {name} {settings or ''}"):
        shard, runner = start_shard(bench, name, settings)
        for shape in REHEARSED_STEPS if bench.rehearsal else steps:
            step = build_step(shard.info.page_tokens, *shape)
            runner.run(step)
            print(f"{shape[0]} x ({shape[1]} new, {shape[2]} cached): {describe_step(bench, runner, step)}")


def start_shard(bench, name, settings):
    bench.model(name)
    directory, started_s = str(bench.folder / name), time.perf_counter()
    defaults = {"device": bench.device.type, "backend": "cuda", "load_format": "dummy", "speculate": 0}
    defaults |= {"max_batch_prefill_tokens": bench.step_rows}
    given = Settings(model_id=directory, **defaults | settings)
    launch = Launch(
        settings=given, private_folder="", model_folder=directory, threads_per_shard=8, memory_budget_bytes=1 << 32
    )
    shard, loaded_s = load_shard(launch, rank=0), time.perf_counter()
    runner = shard.new_runner(pb.WarmupRequest(num_pages=PAGE_COUNT))
    runner.warm_up()
    print(f"Loading and the self-test: {loaded_s - started_s:.1f} s. Warm-up: {time.perf_counter() - loaded_s:.1f} s.")
    return shard, runner


def build_step(page_tokens, sequence_count, new_count, cached_count):
    length, pages, step = cached_count + new_count, itertools.count(), pb.Step()
    for slot in range(sequence_count):
        tokens = [(slot + 7 * index) % 100 for index in range(length)]
        step.admissions.add(
            slot=slot, tokens=tokens, prompt_length=length, max_length=length + 1, num_cached=cached_count
        )
        step.items.add(slot=slot, allowance=new_count, new_pages=itertools.islice(pages, -(-length // page_tokens)))
    return step


def describe_step(bench, runner, step):
    """Dependent launches overlap, so a kernel is charged the time from the end of the last kernel to its own end."""
    with profile(activities=[ProfilerActivity.CPU if bench.rehearsal else ProfilerActivity.CUDA]) as profiler:
        for _ in range(1 if bench.rehearsal else REPEAT_COUNT):
            runner.run(step)
    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    microseconds, last_end = Counter(), 0
    for event in sorted(events, key=lambda event: event.time_range.end):
        if not event.name.startswith("Memcpy"):
            microseconds[event.name[:24]] += event.time_range.end - max(event.time_range.start, last_end)
        last_end = event.time_range.end
    shares = ", ".join(f"{name} {total / REPEAT_COUNT:.0f}" for name, total in microseconds.most_common(8))
    return f"{microseconds.total() / REPEAT_COUNT:.0f} µs ({shares})"
