"""Every kernel that a shard launches, compiled for real cards."""

import importlib.metadata
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from backends import needs_triton

pytestmark = needs_triton
COMPILER = Path(__file__).parents[1] / "support/gpu_compiler.py"
KERNELS = {
    "llama": {"reorder"},
    "mixture": {"route", "sort_pairs", "expert_linear", "add_choices"},
    "windowed": {"add_parts", "layer_norm", "attend_within"},
}
# Each is a model, a compute capability, changes to the model's config, and settings.
USUAL = {f"{model} on sm_{card}": (model, card, {}, {}) for model in KERNELS for card in (80, 86, 89, 90, 120)}
CASES = USUAL | {
    "ragged third shard": (
        "mixture",
        90,
        {"vocab_size": 49_157, "head_dim": 80, "attention_bias": True, "num_experts": 20},
        {"num_shards": 3, "dtype": "float16", "expert_parallel": True},
    ),
    "float32": ("mixture", 86, {}, {"dtype": "float32"}),
}
CANDIDATES = {f"candidates on sm_{card}": ("candidates", card, {}, {}) for card in (89, 90, 120)}
# The assembler leaves a word or two on the stack of a few kernels, even of some with registers to spare.
STRAY_BYTES = 8
# Deeper attention pipelines spill a little more. The tuner takes one only if it is faster all the same.
CANDIDATE_SPILL_BYTES = 24
# Every kernel, and every card.
QUICK = [
    "llama on sm_80",
    "llama on sm_89",
    "llama on sm_90",
    "mixture on sm_120",
    "windowed on sm_86",
    "candidates on sm_90",
]


def skip_before_triton(*version):
    if tuple(map(int, importlib.metadata.version("triton").split(".")[:2])) < version:
        pytest.skip("An older Triton makes slower code of this, as the docs say.")


def on(cases):
    marked = [pytest.param(case, marks=() if case in QUICK else pytest.mark.slow) for case in cases]
    return pytest.mark.parametrize("case", marked)


def compile_case(case):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.run([sys.executable, COMPILER, json.dumps(case)], env=env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def compiled(request):
    def report_of(name):
        result = results[name].result()
        assert result.returncode == 0, result.stderr[-4000:]
        return json.loads(result.stdout)

    chosen = {item.callspec.params["case"] for item in request.session.items if item.path == request.path}
    with ThreadPoolExecutor(2) as threads:
        results = {
            name: threads.submit(compile_case, case) for name, case in (CASES | CANDIDATES).items() if name in chosen
        }
        yield report_of


def named(report, *names):
    kernels = [kernel for kernel in report["warm"] if kernel["name"] in names]
    assert kernels
    return kernels


@on(CASES)
def test_every_kernel_compiles_at_warm_up_and_fits_in_shared_memory(compiled, case):
    report = compiled(case)
    expected = {
        "embed",
        "norm",
        "linear",
        "rotate_and_store",
        "attend",
        "fold_splits",
        "summarize_chunks",
        "select_tokens",
    }
    expected |= KERNELS[CASES[case][0]] | ({"add_parts"} if "shard" in case else set())
    assert {kernel["name"] for kernel in report["warm"]} == expected
    assert [kernel for kernel in report["warm"] if kernel["shared_bytes"] > report["shared_bytes"]] == []
    assert report["late"] == []


@on(CASES | CANDIDATES)
def test_no_kernel_spills_more_than_a_stray_word_or_two(compiled, case):
    skip_before_triton(3, 7)
    max_bytes = CANDIDATE_SPILL_BYTES if case in CANDIDATES else STRAY_BYTES
    spilling = [kernel for kernel in compiled(case)["warm"] if kernel["spilled_bytes"] > max_bytes]
    # A known limit: on an A100, products in float32 do spill.
    assert [kernel for kernel in spilling if not (kernel["takes_float32"] and case.endswith("sm_80"))] == []


@on(CASES)
def test_both_ways_of_attending_sum_a_block_in_the_same_order(compiled, case):
    together, apart = sorted(named(compiled(case), "attend"), key=lambda kernel: kernel["constants"]["APART"])
    assert len(together["sum_layouts"]) == 1
    assert together["sum_layouts"] == apart["sum_layouts"]


@on(USUAL)
def test_products_feed_tensor_cores_ahead_of_time_and_in_order(compiled, case):
    for kernel in named(compiled(case), "linear", "expert_linear", "attend"):
        if not kernel["takes_float32"]:
            assert kernel["uses_tensor_cores"] and kernel["copies_ahead"], kernel
        # A wider operand would deal the inputs out to the tensor core's steps in another order.
        assert kernel["operand_widths"] in ([], ["2"]), kernel


@on(case for case in USUAL if "windowed" not in case)
def test_codes_are_unpacked_in_registers(compiled, case):
    skip_before_triton(3, 9)
    packed = [kernel for kernel in named(compiled(case), "linear", "expert_linear") if kernel["constants"]["BITS"]]
    assert {kernel["constants"]["BITS"] for kernel in packed} == {4, 8}
    assert [kernel for kernel in packed if kernel["stores_before_last_product"] and not kernel["gathers"]] == []


@on(name for name, case in (CASES | CANDIDATES).items() if case[1] >= 90)
def test_a_kernel_that_is_launched_early_waits_before_it_touches_memory(compiled, case):
    assert {kernel["first_access"] for kernel in compiled(case)["warm"]} == {"griddepcontrol.wait"}


@on(["candidates on sm_90"])
def test_hoppers_gemm_loads_with_tma_and_multiplies_with_warp_groups(compiled, case):
    persistent = [kernel for kernel in named(compiled(case), "tma_linear") if kernel["constants"]["PERSISTENT"]]
    instructions = {tuple(kernel["hopper_instructions"]) for kernel in persistent}
    assert instructions == {("HGMMA", "UTMALDG"), ("QGMMA", "UTMALDG")}
