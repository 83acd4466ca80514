"""The same work for shoal, through its HTTP API, and for transformers' continuous batching, in process."""

import gc
import json
import time
from functools import partial
from typing import NamedTuple

import torch
from gpu.bench import MODELS
from gpu.limits import peaks_of


class Work(NamedTuple):
    model: str
    users: int
    prompt_tokens: int
    new_tokens: int
    # In tokens/s, on an H100.
    target: int | None = None
    # A key of FORMAT_SETTINGS.
    weight_format: str = ""

    def __str__(self):
        model = f"{self.model} {self.weight_format}".strip()
        return f"{model}, {self.users} x ({self.prompt_tokens} in, {self.new_tokens} out)"


FORMAT_SETTINGS = {
    "": {},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
    "fp8": {"activation_dtype": "fp8", "max_batch_size": 1024},
}
WORKS = [
    Work("8B", 1, 32, 256, 250),
    Work("8B", 256, 128, 128),
    Work("8B", 8, 4096, 1, 38_000),
    Work("1B", 1, 32, 256),
    Work("8B", 1, 32, 256, None, "int8"),
    Work("8B", 1, 32, 256, 510, "int4"),
    Work("8B", 256, 128, 128, None, "int4"),
    Work("8B", 1, 32, 256, None, "fp8"),
    Work("8B", 8, 4096, 1, 60_000, "fp8"),
    Work("8B", 1024, 128, 128, 30_000, "fp8"),
]
REHEARSED_WORKS = [
    Work("tiny", 1, 2, 2),
    Work("tiny", 2, 2, 2),
    Work("tiny", 1, 8, 1),
    Work("tiny", 1, 2, 2, None, "int4"),
]
READY_TARGET_S = 12


def works_of(bench):
    return REHEARSED_WORKS if bench.rehearsal else WORKS


def measure_shoal(bench):
    for model in bench.large_models:
        measure_served(bench, model)
    with bench.attempt("a warm start"), bench.server(bench.large_models[0]):
        (bench.folder / "shoal ready.json").write_text(json.dumps(bench.ready_s))


def measure_served(bench, model, weight_format=""):
    settings = FORMAT_SETTINGS[weight_format]
    with bench.attempt(f"serving {model} {weight_format}"), bench.server(model, ask=count_tokens, **settings) as ask:

        def generate(prompts, new_tokens):
            return sum(ask([(prompt, new_tokens) for prompt in prompts]))

        for work in works_of(bench):
            if (work.model, work.weight_format) == (model, weight_format):
                measure(bench, "shoal", work, generate)


async def count_tokens(post, request):
    prompt, new_tokens = request
    reply = await post("v1/completions", model="any", prompt=prompt, max_tokens=new_tokens, temperature=0)
    return reply["usage"]["completion_tokens"]


def measure_transformers(bench):
    from transformers import ContinuousBatchingConfig, GenerationConfig

    # The largest batch goes first, in case time runs out.
    works = sorted(works_of(bench), key=lambda work: -work.users)
    for name in bench.large_models:
        with bench.attempt(f"transformers on {name}"):
            model = bench.transformers_model(name, bench.dtype)
            settings = GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
            # Left alone it takes most of the memory, which on a host is not ours to take.
            batching = ContinuousBatchingConfig(
                **({"num_blocks": 8, "max_batch_tokens": 64} if bench.rehearsal else {})
            )
            with model.continuous_batching_context_manager(
                settings, block=True, timeout=5, continuous_batching_config=batching
            ) as manager:
                print(f"        attention: {model.config._attn_implementation}")
                for work in works:
                    if work.model == name and not work.weight_format:
                        measure(bench, "transformers", work, partial(generate_with, manager))
        model = manager = None
        gc.collect()
        torch.cuda.empty_cache()


def generate_with(manager, prompts, new_tokens):
    for prompt in prompts:
        manager.add_request(prompt, max_new_tokens=new_tokens)
    counts = []
    while len(counts) < len(prompts):
        result = manager.get_result(timeout=1)
        assert result or manager.is_running(), "transformers' generation thread ended"
        if result and result.is_finished():
            assert not result.error, result.error
            counts.append(len(result.generated_tokens))
    return sum(counts)


def measure(bench, system, work, generate):
    """The faster of two runs, each on prompts that no cache has seen."""
    with bench.attempt(str(work)):
        times = []
        for _ in range(2):
            prompts = [bench.prompt(work.model, work.prompt_tokens) for _ in range(work.users)]
            started = time.perf_counter()
            num_generated = generate(prompts, work.new_tokens)
            times.append(time.perf_counter() - started)
            assert num_generated == work.users * work.new_tokens, num_generated
            (bench.folder / f"{system} {work}.json").write_text(json.dumps(min(times)))
        print(f"        {times[0]:.3f} s, then {times[1]:.3f} s")


def print_table(bench):
    rows = [
        (work, *(seconds_of(bench, system, work) for system in ("shoal", "transformers"))) for work in works_of(bench)
    ]
    if not any(ours or theirs for _, ours, theirs in rows):
        return
    peaks = peaks_of(bench.device)
    print(f"\n== tokens/s, of the prompt where one token comes out. The card: {peaks}")
    print(f"{'work':<36}{'shoal':>9}{'transformers':>14}{'ratio':>7}  {'share of the card':<20}target on an H100")
    for work, ours, theirs in rows:
        tokens = work.users * (work.prompt_tokens if work.new_tokens == 1 else work.new_tokens)
        speeds = [f"{tokens / seconds:,.1f}" if seconds else "-" for seconds in (ours, theirs)]
        ratio = f"{theirs / ours:.2f}" if ours and theirs else "-"
        share = share_of_card(work, ours, peaks) if ours else "-"
        print(f"{work!s:<36}{speeds[0]:>9}{speeds[1]:>14}{ratio:>7}  {share:<20}{work.target or ''}")
    if ready_s := seconds_of(bench, "shoal", "ready"):
        print(f"{'seconds to ready, warm':<36}{ready_s:>9.1f}{'':>43}{READY_TARGET_S}")


def seconds_of(bench, system, work):
    path = bench.folder / f"{system} {work}.json"
    return json.loads(path.read_text()) if path.exists() else None


def share_of_card(work, seconds, peaks):
    """Counts only what no implementation can avoid: each weight read once a step, and causal attention."""
    model = MODELS[work.model]
    hidden, layers = model["hidden_size"], model["num_hidden_layers"]
    queries, keys = (model[heads] * model["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    body, head = (
        layers * hidden * (2 * queries + 2 * keys + 3 * model["intermediate_size"]),
        hidden * model["vocab_size"],
    )
    if work.users == 1 and work.new_tokens > 1:
        body_bytes, head_bytes = {"": (2, 2), "int8": (1, 1), "int4": (0.5, 1), "fp8": (1, 2)}[work.weight_format]
        step_bytes = body_bytes * body + head_bytes * head
        return f"{step_bytes * work.new_tokens / seconds / peaks.bytes_per_s:.0%} of bandwidth"
    fed = work.prompt_tokens + work.new_tokens - 1
    operations = 2 * work.users * (body * fed + head * work.new_tokens + layers * queries * fed**2)
    peak = peaks.operations_per_s * (2 if work.weight_format == "fp8" else 1)
    return f"{operations / seconds / peak:.0%} of peak"
