"""A tiny model through the cuda back end's own code, in Triton's interpreter."""

import os
import subprocess
import sys
from collections import defaultdict

import pytest
import torch
from backends import backend_for, needs_triton
from stepper import Stepper, logits_on_shards
from tiny_models import save_tiny_llama

from shoal_kernels.backend import Heads
from shoal_proto import shard_pb2 as pb
from shoal_proto.errors import StartupError
from shoal_shard.comparisons import Comparisons
from shoal_shard.layout import Feed, Layout, Shape
from shoal_shard.slots import Sequence

pytestmark = needs_triton
INTERPRETED = {"backend": "cuda", "device": "cpu", "max_batch_prefill_tokens": 8, "max_total_tokens": 48}
PROMPTS = [[5, 200, 17], [9], [300, 1]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def model(folder):
    return save_tiny_llama(folder, num_hidden_layers=1)


@pytest.fixture(scope="module")
def stepper(folder, model):
    stepper = Stepper(folder, **INTERPRETED)
    stepper.runner.warm_up()
    return stepper


def greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def step_of(admitted=(), running=()):
    items = [pb.Item(slot=admission.slot, allowance=3, new_pages=pages) for admission, pages in admitted]
    items += [pb.Item(slot=slot, allowance=1) for slot in running]
    return pb.Step(admissions=[admission for admission, _ in admitted], items=items)


def run_overlapped(runner, steps):
    """Starts each step before the last is finished. Gives each slot's outputs."""
    outputs, started = defaultdict(list), runner.start(steps[0])
    for step in [*steps[1:], None]:
        earlier, started = started, step and runner.start(step)
        for output in runner.finish(earlier).outputs:
            outputs[output.slot].append(output)
    return outputs


def test_padded_and_overlapped_steps_give_transformers_tokens_and_the_bits_of_a_lone_request(stepper, model):
    admitted = [stepper.admit(prompt, 16, slot, logprobs=pb.LOGPROBS_RAW) for slot, prompt in enumerate(PROMPTS)]
    outputs = run_overlapped(stepper.runner, [step_of(admitted), *[step_of(running=range(3))] * 2])

    for slot, prompt in enumerate(PROMPTS):
        assert [output.tokens[0].id for output in outputs[slot]] == greedy(model, prompt, 3)
    alone = stepper.generate(PROMPTS[0], 3, allowance=1, logprobs=pb.LOGPROBS_RAW)
    assert [output.tokens[0] for output in outputs[0]] == list(alone.tokens)


def test_a_step_that_started_before_its_sequence_ended_says_nothing_of_it(stepper, model):
    ends_at_once = stepper.admit(PROMPTS[0], 16, 0, end_tokens=greedy(model, PROMPTS[0], 1))
    successor = stepper.admit(PROMPTS[1], 3, 0)
    steps = [step_of([ends_at_once]), step_of(running=[0]), step_of([successor]), *[step_of(running=[0])] * 2]

    outputs = run_overlapped(stepper.runner, steps)[0]

    assert [output.finish for output in outputs] == [pb.FINISH_END_TOKEN, pb.FINISH_NONE, pb.FINISH_LENGTH]
    assert [output.tokens[0].id for output in outputs[1:]] == greedy(model, PROMPTS[1], 2)


def test_a_rank_that_has_already_read_an_end_lays_out_the_same_rows_as_one_that_has_not(stepper, model):
    runner = stepper.runner
    first = runner.run(step_of([stepper.admit(PROMPTS[0], 16, 0, end_tokens=greedy(model, PROMPTS[0], 1))]))
    assert first.outputs[0].finish == pb.FINISH_END_TOKEN

    for num_feeds in (1, 0):
        started = runner.start(step_of(running=[0]))
        assert len(started.feeds) == num_feeds
        assert not runner.finish(started).outputs


def test_two_shards_give_transformers_logits(folder, model):
    tokens = list(range(100, 111))
    logits, _ = logits_on_shards(folder, tokens, num_shards=2, **INTERPRETED | {"max_batch_prefill_tokens": 24})
    assert len(logits) == 16
    torch.testing.assert_close(logits[:11], model(torch.tensor([tokens])).logits[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("sequences", "rows", "wanted", "expected"),
    [
        (3, 1, 1, (4, 4)),
        (5, 8, 8, (48, 48)),
        (128, 8, 8, (1024, 1024)),
        (1, 500, 1, (512, 16)),
        (1, 1025, 1, (1152, 16)),
        (200, 6, 1, (1280, 256)),
        (1, 1025, 1025, (1025, 1025)),
    ],
    ids=["decoding", "drafts", "many drafts", "prompt", "large prompt", "prompts and decoding", "scored prompt"],
)
def test_a_step_takes_the_smallest_bucket_that_holds_it(sequences, rows, wanted, expected):
    sequence = Sequence(0, 1, 2000, frozenset(), 0, "", 1, 0)
    feeds = [Feed(sequence, range(rows), list(range(rows - wanted, rows)))] * sequences
    shape, values = Layout(backend_for("cuda", torch.float16), 2048, spare_slot=256).arrange(feeds)
    assert shape == Shape(expected[0], shape.spans, expected[1])
    assert values[: shape.rows] == [0] * (sequences * rows) + [256] * (shape.rows - sequences * rows)


@pytest.mark.parametrize("window", [0, 250], ids=["whole", "past the first"])
def test_three_splits_are_folded_alike_in_a_prompt_and_when_decoded(window):
    heads = Heads(queries=1, kv=1, size=16, group=1, offset=0)
    Comparisons(backend_for("cuda", torch.float16), torch.float16).attention(heads, 530, window)


def test_the_sampler_agrees_with_the_reference_on_a_vocabulary_of_several_blocks():
    Comparisons(backend_for("cuda", torch.float32), torch.float32).sample(20_003)


@pytest.mark.parametrize(
    ("operation", "damage", "message"),
    [
        ("norm", lambda x, weight, epsilon, out, select: out.mul_(1.01), "kernel norm differs from the reference"),
        ("norm", lambda x, weight, epsilon, out, select: out[1].fill_(torch.nan), "kernel norm differs"),
        (
            "linear",
            lambda x, matrix, out, epilogue: out.mul_(1 + 1e-6 * len(x)),
            r"linear \(dense, .*\) gives a row different",
        ),
        ("sample", lambda logits, rows, table, tokens, out: out.ids[3].add_(1), "kernel sample chooses other tokens"),
    ],
)
def test_a_faulty_kernel_stops_start_up(folder, model, monkeypatch, operation, damage, message):
    from shoal_kernels.cuda import CudaBackend

    sound = getattr(CudaBackend, operation)
    monkeypatch.setattr(CudaBackend, operation, lambda self, *given: (sound(self, *given), damage(*given)))
    with pytest.raises(StartupError, match=f"{message}.*--backend reference"):
        Stepper(folder, **INTERPRETED)


@pytest.mark.parametrize("settings", [{"quantize": "int4"}, {"speculate": "auto"}], ids=["the model", "its copy"])
def test_a_faulty_four_bit_kernel_stops_start_up(tmp_path, monkeypatch, settings):
    from shoal_kernels.cuda import CudaBackend

    def linear(self, x, matrix, out, epilogue):
        sound(self, x, matrix, out, epilogue)
        if matrix.scheme and matrix.scheme.table is not None:
            out.mul_(1.01)

    save_tiny_llama(tmp_path)
    sound = CudaBackend.linear
    monkeypatch.setattr(CudaBackend, "linear", linear)
    with pytest.raises(StartupError, match=r"linear \(table4, \d+ x \d+\) differs.*--backend reference"):
        Stepper(tmp_path, **INTERPRETED | settings | {"max_batch_prefill_tokens": 1})


def test_serving_on_a_cpu_never_imports_triton(folder, model):
    script = (
        f"from stepper import *; Stepper('{folder}').generate([1], 2); import sys; assert 'triton' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": ":".join(sys.path)}, check=True)
