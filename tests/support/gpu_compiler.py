"""Compiles what a shard would launch on a given card, with no GPU: `python gpu_compiler.py CASE` prints JSON.

It runs in a process of its own, since Triton either interprets or compiles for a process's whole life.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from shoal_kernels.backend import Batch, Epilogue, Experts, Heads, Reading, Routes, Rows
from shoal_kernels.cuda import CudaBackend, linear
from shoal_kernels.cuda.card import Chip
from shoal_kernels.cuda.tuning import Tuner
from shoal_kernels.quantized import Encoding, Quantized, Scheme
from shoal_kernels.texts import Sight, pack_texts
from shoal_proto import shard_pb2 as pb
from shoal_proto.launch import Launch
from shoal_proto.settings import Settings
from shoal_shard import loading, place
from shoal_shard.dummy import DummyCheckpoint
from shoal_shard.group import SoloGroup
from shoal_shard.runner import Runner

# An A100, an A10, an L40S, an H100 and an RTX 5090.
CHIPS = {
    80: Chip(80, 108, 163 << 10),
    86: Chip(86, 72, 99 << 10),
    89: Chip(89, 142, 99 << 10),
    90: Chip(90, 132, 227 << 10),
    120: Chip(120, 170, 99 << 10),
}
LLAMA_8B_LAYER = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}
# Changes to that, for the layers of Qwen3 30B-A3B and Gemma 3 4B.
MODELS = {
    "llama": {},
    "mixture": {
        "model_type": "qwen3_moe",
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "num_key_value_heads": 4,
        "head_dim": 128,
    },
    "windowed": {
        "model_type": "gemma3_text",
        "vocab_size": 262_208,
        "hidden_size": 2560,
        "intermediate_size": 10_240,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
    },
}
# The encoding, the group size, and whether there are zero points and an order. The smallest groups take most memory.
SCHEMES = [
    (Encoding.TABLE4, 64, False, False),
    (Encoding.INT8, 128, False, False),
    (Encoding.INT4, 128, True, True),
    (Encoding.FP8, 4096, False, False),
    (Encoding.INT8, 48, True, False),
]


class Compiler:
    """A card that compiles each launch and runs none. It is Triton's driver too."""

    device = torch.device("meta")

    def __init__(self, chip):
        self.chip, self.kernels, self.tuner = chip, {}, Tuner()
        triton.runtime.driver.set_active(self)

    def get_current_device(self):
        return self.chip.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.chip.capability, 32)

    def launch(self, kernel, grid, *arguments, **constants):
        assert all(0 < size <= limit for size, limit in zip(grid, (2**31 - 1, 65_535, 65_535), strict=False)), grid
        compiled = kernel.warmup(*arguments, grid=grid, **constants, **self.chip.launch_options)
        self.kernels.setdefault(compiled.hash, (compiled, constants))

    def write(self, target, source):
        pass

    def read(self, tensors):
        return Reading([torch.zeros_like(tensor, device="cpu") for tensor in tensors])

    def capture(self, operations):
        return operations


class CompilingTuner(Tuner):
    """Compiles every candidate of a problem."""

    def select_config(self, problem, build_trial):
        if problem not in self.choices:
            trial = build_trial()
            for config in problem.list_candidates():
                trial.launch(config, 0)
        return super().select_config(problem, build_trial)


def warm_runner(card, config, **settings):
    """The last rank, loaded as usual, but with weights that have only shapes, and no other ranks."""
    group = SoloGroup(SimpleNamespace(zeros=lambda shape, dtype: torch.empty(shape, dtype=dtype, device="meta")))
    group.size = settings.get("num_shards", 1)
    group.rank = group.size - 1
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("shoal_kernels.cuda.open_card", return_value=card),
        mock.patch.multiple(place, require_triton=mock.Mock(), join_group=lambda *_: group),
        mock.patch.object(loading, "KernelCheck"),
        mock.patch.object(
            DummyCheckpoint, "read", lambda self, name, shape, part, *_: torch.empty(shape, device="meta")[part]
        ),
    ):
        Path(folder, "config.json").write_text(json.dumps(LLAMA_8B_LAYER | config))
        given = Settings(model_id=folder, device="cpu", backend="cuda", load_format="dummy", speculate=0, **settings)
        launch = Launch(
            settings=given, private_folder="", model_folder=folder, threads_per_shard=1, memory_budget_bytes=1 << 40
        )
        shard = loading.load_shard(launch, group.rank)
    runner = Runner(shard.model, shard.capacity, num_pages=100_000)
    runner.warm_up()
    return runner


def run_odd_steps(runner):
    for count, length, scored in [(1, 1, 0), (3, 5, 1), (255, 1, 0), (7, 199, 0), (1, 1281, 1), (17, 120, 1)]:
        admissions = [
            pb.Admission(slot=slot, tokens=[0] * length, prompt_length=length, max_length=length + 1)
            for slot in range(count)
        ]
        items = [pb.Item(slot=slot, allowance=length, score_prompt=scored) for slot in range(count)]
        runner.run(pb.Step(admissions=admissions, items=items))


def run_cuobjdump(compiled, option):
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        return subprocess.check_output([tool, option, file.name], text=True, env={"PATH": str(tool.parent)})


def spilled_bytes(compiled):
    return int(re.search(r"STACK:(\d+)", run_cuobjdump(compiled, "-res-usage"))[1])


def list_hopper_instructions(compiled):
    return sorted(set(re.findall(r"[HQ]GMMA|UTMALDG", run_cuobjdump(compiled, "-sass"))))


def describe(compiled, constants):
    ptx, ir = compiled.asm["ptx"], compiled.asm["ttgir"]
    layouts = dict(re.findall(r"^(#\w+) = (.*)$", ir, re.MULTILINE))
    sums = re.findall(r"arith\.addf[^\n]*\n\s*tt\.reduce\.return[^\n]*\n\s*\}\) : \(tensor<(\w+), (#\w+)>", ir)
    return {
        "name": compiled.name,
        "constants": {name: value for name, value in constants.items() if name.isupper() and name != "OPERAND"},
        "shared_bytes": compiled.metadata.shared,
        "takes_float32": compiled.src.signature.get("x") == "*fp32",
        "gathers": compiled.src.signature.get("order") == "*i32",
        "spilled_bytes": spilled_bytes(compiled),
        "first_access": re.search(r"griddepcontrol\.wait|(ld|st|atom)\.global|cp\.async(?!\.bulk\.prefetch)", ptx)[0],
        "hopper_instructions": list_hopper_instructions(compiled) if compiled.name == "tma_linear" else [],
        "stores_before_last_product": bool(
            re.search(r"st\.shared|stmatrix", ptx[ptx.find("cp.async") : max(0, ptx.rfind("mma"))])
        ),
        "uses_tensor_cores": "mma" in ptx,
        "copies_ahead": "cp.async.cg" in ptx,
        "operand_widths": sorted(set(re.findall(r"kWidth = (\d+)", ir))),
        "sum_layouts": sorted({f"{shape} {layouts[layout]}" for shape, layout in sums}),
    }


def quantized_matrix(backend, outputs, inputs, turn):
    encoding, group_size, has_zeros, ordered = SCHEMES[turn % len(SCHEMES)]
    by_group = empty(outputs, -(-inputs // group_size))
    table, order = empty(16) if encoding is Encoding.TABLE4 else None, empty(inputs) if ordered else None
    scheme = Scheme(encoding, group_size, by_group, by_group if has_zeros else None, table, order)
    return backend.pack(Quantized(empty(outputs, inputs, dtype=torch.uint8), scheme, inputs), None)


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=Compiler.device)


def launch_quantized(backend, card, turn):
    """Every packed tile at Llama 3.1 8B's width. The encodings and epilogues take turns, from a different start."""
    width = LLAMA_8B_LAYER["hidden_size"]
    for index, tile in enumerate(linear.usable_tiles(card.chip, 1024, False, 2, True), turn):
        gated = index % 3 == 0 and tile.outputs > linear.MIN_SIDE
        x, out = empty(tile.rows, width, dtype=torch.bfloat16), empty(tile.rows, width // (1 + gated))
        with mock.patch.object(card.tuner, "select_config", return_value=tile):
            backend.linear(
                x, quantized_matrix(backend, width, width, index), out, Epilogue.SWIGLU if gated else Epilogue.STORE
            )
    ints = empty(1, 1, dtype=torch.int32)
    backend.embed(
        Batch(Rows(ints, ints), ints, ints, ints), quantized_matrix(backend, width, width, turn), 0, empty(1, width)
    )


def launch_quantized_experts(backend, card, turn):
    """Qwen3 30B-A3B's, with few rows and with many, and the encodings in turn. Then a float32 router with a bias."""
    for index, rows in enumerate([1, 256, 1024]):
        gate_up, down = (
            [quantized_matrix(backend, *shape, turn + 2 * index + side)] * 128
            for side, shape in enumerate([(1536, 2048), (2048, 768)])
        )
        experts = backend.join(Experts(0, gate_up, down, Epilogue.SWIGLU))
        routes = Routes(empty(rows, 8, dtype=torch.int32), empty(rows, 8))
        backend.experts(empty(rows, 2048, dtype=torch.bfloat16), experts, routes, empty(rows, 2048), Epilogue.ADD)
    backend.linear(empty(rows, 2048), backend.pack(empty(64, 2048), None), empty(rows, 64))
    backend.route(empty(rows, 64), empty(64), True, routes)


def launch_encoder(backend, card, turn):
    """What BERT adds, at its base size, and attention within texts at three sizes of head, the first with a bias."""
    states, operand, gains = empty(512, 768), empty(512, 768, dtype=torch.bfloat16), empty(768)
    backend.layer_norm(states, gains, gains, 1e-12, operand)
    up = backend.pack(empty(3072, 768, dtype=torch.bfloat16), empty(3072))
    backend.linear(operand, up, empty(512, 3072, dtype=torch.bfloat16), Epilogue.GELU)
    for size, bias in [(64, empty(12, 1023)), (128, None), (256, None)]:
        q = states.view(512, -1, size)
        backend.attend_within(q, q, q, 0.1, pack_texts([512], backend.device), Sight(bias=bias), operand.view(q.shape))


def launch_candidates(backend, card):
    """What the tuner may choose, and the fp8 kernels."""
    card.tuner, width, bfloat16 = CompilingTuner(), LLAMA_8B_LAYER["hidden_size"], torch.bfloat16
    codes = empty(width, width, dtype=torch.uint8)
    for rows, epilogue, group_size in [
        (32, Epilogue.ADD, 0),
        (2048, Epilogue.SWIGLU, 0),
        (2048, Epilogue.ADD, width),
        (256, Epilogue.SWIGLU, 128),
    ]:
        weight = codes.to(bfloat16)
        if group_size:
            weight = Quantized(codes, Scheme(Encoding.W8A8, group_size, empty(width, width // group_size)), width)
        out = empty(rows, width // 2, dtype=bfloat16) if epilogue.gated else empty(rows, width)
        backend.linear(empty(rows, width, dtype=bfloat16), backend.pack(weight, None), out, epilogue)
    heads = Heads(queries=32, kv=8, size=128, group=4, offset=0)
    for rows, cache_dtype in [(1, bfloat16), (2048, torch.float8_e4m3fn)]:
        ints, qkv, cache = (
            empty(2, 8192, dtype=torch.int32),
            empty(rows, 6144),
            empty(1, 8, 2, 16, 128, dtype=cache_dtype),
        )
        batch = Batch(Rows(ints, ints), ints, ints, ints)
        backend.rotate_and_store(qkv, empty(1, 128), heads, batch, cache)
        backend.attend(qkv, 0.1, heads, batch, cache, empty(rows, width, dtype=bfloat16))


# What a model's dummy weights never launch.
EXTRAS = {"llama": launch_quantized, "mixture": launch_quantized_experts, "windowed": launch_encoder}


def main(model, capability, config, settings):
    card = Compiler(CHIPS[capability])
    backend = CudaBackend(card, torch.bfloat16, query_group=4)
    if model == "candidates":
        launch_candidates(backend, card)
        num_warm = len(card.kernels)
    else:
        if not settings:
            EXTRAS[model](backend, card, list(CHIPS).index(capability))
        runner = warm_runner(card, MODELS[model] | config, **settings)
        num_warm = len(card.kernels)
        run_odd_steps(runner)
    kernels = [describe(*each) for each in card.kernels.values()]
    print(json.dumps({"shared_bytes": card.chip.shared_bytes, "warm": kernels[:num_warm], "late": kernels[num_warm:]}))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
