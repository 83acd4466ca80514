"""The tuner's choices, and that every configuration that it may choose gives the baseline's bits."""

from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from backends import REFERENCE, assert_close

triton = pytest.importorskip("triton")

from shoal_kernels.backend import Epilogue, Heads  # noqa: E402
from shoal_kernels.cuda import CudaBackend, linear, open_card, split_k, tma_linear  # noqa: E402
from shoal_kernels.cuda.tuning import Trial, Tuner  # noqa: E402
from shoal_kernels.quantized import Encoding  # noqa: E402
from shoal_shard.comparisons import Codes, Comparisons, ExpertShapes, Form  # noqa: E402


class ToyProblem(NamedTuple):
    kernel_source: str = "first"

    def list_kernels(self):
        return [SimpleNamespace(cache_key=self.kernel_source)]

    def list_candidates(self):
        return ["baseline", "fast but different", "too large", "broken", "faster", "slower"]


class ToyProfiler:
    def __init__(self, device_name="A"):
        self.device_name, self.compiled_count, self.trial_count, self._last_config = device_name, 0, 0, None

    def compile(self, operations):
        self.compiled_count += len(operations)

    def measure_seconds(self, operations):
        operations()
        return {"baseline": 3, "fast but different": 1, "faster": 2, "slower": 4}[self._last_config]

    def build_trial(self):
        self.trial_count += 1
        output = torch.zeros(1)

        def launch(config, index):
            if config == "too large":
                raise triton.OutOfResources(2, 1, "shared memory")
            if config == "broken":
                raise RuntimeError("PassManager::run failed")
            self._last_config = config
            output.fill_(1 + 2**-23 * (config == "fast but different"))

        return Trial(launch, output)


def tune(profiler, problem):
    return Tuner(profiler).select_config(problem, profiler.build_trial)


def test_the_fastest_candidate_with_the_baselines_bits_wins_and_is_cached_by_gpu_and_source(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    cold, warm, other_gpu, edited = ToyProfiler(), ToyProfiler(), ToyProfiler("B"), ToyProfiler()
    choices = [tune(each, ToyProblem()) for each in (cold, warm, other_gpu)] + [tune(edited, ToyProblem("second"))]
    assert choices == ["faster"] * 4
    assert [each.trial_count for each in (cold, warm, other_gpu, edited)] == [1, 0, 1, 1]
    assert (cold.compiled_count, warm.compiled_count) == (6, 0)


def test_a_damaged_cache_entry_is_tuned_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    tune(ToyProfiler(), ToyProblem())
    (entry,) = tmp_path.glob("*/*")
    entry.write_text("'fas")
    assert tune(ToyProfiler(), ToyProblem()) == "faster"


def create_hopper_backend(select_config):
    card = open_card(torch.device("cpu"))
    card.chip, card.tuner = (
        replace(card.chip, capability=90, processors=3),
        SimpleNamespace(select_config=select_config),
    )
    return CudaBackend(card, torch.float16, query_group=2)


@pytest.mark.parametrize("index", range(len(tma_linear.TILES)))
def test_a_tma_tile_gives_the_bits_of_the_pointer_kernel(index):
    tile, epilogue, fp8 = tma_linear.TILES[index], list(Epilogue)[index % len(Epilogue)], index % 3 == 1
    row_count, width, inputs = tile.rows + 3, tile.outputs + 8, tile.depth * (1 + fp8) + 16
    form = Form(width * (1 + epilogue.gated), inputs, codes=Codes(Encoding.W8A8, inputs, inputs) if fp8 else None)

    def select_tma_tile(problem, build_trial):
        assert problem.supports_tma
        return tile

    backends = create_hopper_backend(select_tma_tile), create_hopper_backend(Tuner().select_config), REFERENCE
    weight = Comparisons(backends[0], torch.float16).random_weight(form)
    x, bias = torch.randn(row_count, inputs).half(), torch.randn(form.outputs) if index % 2 else None
    initial = torch.randn(row_count + 1, width + 8).to(torch.float16 if epilogue.gated else torch.float32)
    outputs = [initial.clone() for _ in backends]
    for backend, out in zip(backends, outputs, strict=True):
        backend.linear(x, backend.pack(weight, bias, gated=epilogue.gated), out[:-1, :width], epilogue)
    assert torch.equal(outputs[0], outputs[1])
    assert_close(outputs[0], outputs[2], backends[0])


@pytest.mark.parametrize("group_size", [128, 384], ids=["block scales", "channel scales"])
def test_fp8_gemms_and_experts_match_the_reference_at_every_batch_size(group_size):
    comparisons = Comparisons(create_hopper_backend(Tuner().select_config), torch.float16)
    gate_up = Form(144, 384, codes=Codes(Encoding.W8A8, 384, group_size))
    comparisons.linear(gate_up._replace(biased=True), Epilogue.SWIGLU, torch.float16, 20)
    down = Form(384, 72, codes=Codes(Encoding.W8A8, 72, 72))
    comparisons.experts(ExpertShapes(range(1, 3), 2, gate_up, down, Epilogue.SWIGLU), Epilogue.ADD, 3)


@pytest.mark.parametrize("epilogue", [Epilogue.STORE, Epilogue.ADD])
def test_k_partitions_give_the_same_bits_in_parallel_and_in_sequence(epilogue):
    def select_last_for_few_rows(problem, build_trial):
        config = problem.list_candidates()[-1 if problem.row_count == 16 else 0]
        config_types.add(type(config))
        return config

    config_types, inputs = set(), split_k.MIN_INPUTS + 300
    form = Form(20, inputs, biased=True, codes=Codes(Encoding.TABLE4, inputs, 64))
    Comparisons(create_hopper_backend(select_last_for_few_rows), torch.float16).linear(
        form, epilogue, torch.float16, 17
    )
    assert config_types == {split_k.ParallelTile, linear.Tile}


@pytest.mark.parametrize(("window", "cache_dtype"), [(0, torch.float8_e4m3fn), (100, torch.float16)])
def test_the_largest_attention_tile_in_prefill_gives_the_bits_of_the_smallest_in_decode(window, cache_dtype):
    def select_extreme_tile(problem, build_trial):
        return (max if problem.workload.query_length > 1 else min)(problem.list_candidates())

    heads = Heads(queries=2, kv=1, size=16, group=2, offset=0)
    Comparisons(create_hopper_backend(select_extreme_tile), torch.float16).attention(
        heads, 330, window, False, cache_dtype
    )


def test_trials_run_their_baselines():
    def run_trial(problem, build_trial):
        trial, baseline = build_trial(), problem.list_candidates()[0]
        trial.output.fill_(torch.nan)
        trial.launch(baseline, 1)
        assert trial.output.isfinite().all()
        return baseline

    backend = create_hopper_backend(run_trial)
    Comparisons(backend, torch.float16).linear(Form(32, 48), Epilogue.STORE, torch.float16, 2)
    Comparisons(backend, torch.float16).attention(Heads(queries=2, kv=1, size=16, group=2, offset=0), 20)
