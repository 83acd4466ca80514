"""The engine in this process, so that a test can be a client that does not read."""

import asyncio
import threading
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from fake_server import tokenizer_folder
from fake_shard import FakeShard, pooled, shard_info

from shoal_proto.errors import GenerationError, InvalidRequestError, OverloadedError, UnavailableError
from shoal_proto.launch import Launch
from shoal_proto.model import describe_model
from shoal_proto.process import Working
from shoal_proto.settings import Settings
from shoal_proto.shard_pb2 import FINISH_REJECTED, Output
from shoal_router import jobs, output_queue, recovery, shard_grammars
from shoal_router.capacity import work_out_capacity
from shoal_router.choice import Choice
from shoal_router.engine import POOLED_TOKENS_PER_PLACE, Engine
from shoal_router.generation import MAX_UNREAD_TOKENS
from shoal_router.intake import Intake
from shoal_router.recovery import LEAST_TIMEOUT_S, step_timeout_s
from shoal_router.request import Format, Request
from shoal_router.scheduling.pooling import PoolingScheduler
from shoal_router.scheduling.scheduler import Scheduler
from shoal_router.shards import Shards
from shoal_router.text.tokenizer import load_tokenizer


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    launch = Launch(
        settings=Settings(model_id="model", max_concurrent_requests=2),
        private_folder=str(tmp_path_factory.mktemp("launch")),
        model_folder=tokenizer_folder(),
        threads_per_shard=16,
        memory_budget_bytes=0,
    )
    model = describe_model(launch.model_folder)
    capacity = work_out_capacity(launch, model, [shard_info()])
    return launch, capacity, Intake(launch, load_tokenizer(launch.model_folder, launch.settings), model, capacity)


@pytest.fixture
def run(parts):
    launch, capacity, intake = parts

    @asynccontextmanager
    async def running(task):
        info = shard_info() if task == "generate" else shard_info(page_bytes=0, max_pages=0)
        shard, shards = FakeShard(launch.shard_address(0), info), Shards(launch)
        scheduler = Scheduler() if task == "generate" else PoolingScheduler()
        await shards.start(capacity.num_pages, intake.vocabulary)
        engine = Engine(task, intake, scheduler, shards, capacity)
        serving = asyncio.create_task(engine.run())
        await asyncio.sleep(0)
        try:
            yield engine, scheduler, shard
            scheduler.audit()
            assert not (scheduler.running or scheduler.waiting or serving.done())
        finally:
            serving.cancel()
            await asyncio.wait([serving])
            await shards.close()
            shard.stop()

    def run(scenario, task="generate"):
        async def main():
            async with asyncio.timeout(60), running(task) as running_parts:
                await scenario(*running_parts)

        asyncio.run(main())

    return run


def request(max_tokens, prompt="Hi", **options):
    return Request(prompts=[prompt], max_tokens=max_tokens, seed=1, ignore_eos=True, **options)


async def answer(engine, request):
    async with engine.generate(request) as generation:
        (whole,) = await generation.collect()
        return whole.text


def test_a_request_that_is_not_read_leaves_the_batch_and_later_goes_on(run):
    async def scenario(engine, scheduler, shard):
        long = request(2 * MAX_UNREAD_TOKENS)
        async with engine.generate(long) as unread:
            expected = await answer(engine, long)
            assert MAX_UNREAD_TOKENS <= unread.num_generated_tokens < MAX_UNREAD_TOKENS + 4
            assert not scheduler.pool.num_held
            assert [whole.text for whole in await unread.collect()] == [expected]

    run(scenario)


@asynccontextmanager
async def hold_write_open(engine):
    """Opens a stream whose reader stays in its first write until the block ends."""
    async with engine.generate(request(4 * MAX_UNREAD_TOKENS, "Other")) as stream:
        await anext(stream)
        yield
        await anext(stream)


async def wait_until_unscheduled(scheduler, generation):
    (sequence,) = generation.sequences
    while sequence in scheduler.running or sequence in scheduler.waiting:
        await asyncio.sleep(0.001)


def test_steps_run_during_a_write_and_their_outputs_merge_into_one_event(run, monkeypatch):
    async def scenario(engine, scheduler, shard):
        scored = request(MAX_UNREAD_TOKENS + 9, "A long prompt. " * 40, logprobs=True, top_logprobs=2, echo=True)
        async with AsyncExitStack() as stack:
            async with hold_write_open(engine):
                generation = await stack.enter_async_context(engine.generate(scored))
                await wait_until_unscheduled(scheduler, generation)
                assert generation.num_generated_tokens == 0
            (events,) = [events async for events in generation]
        async with engine.generate(scored) as generation:
            assert events == await generation.collect()

    monkeypatch.setattr(output_queue, "_WRITE_TIMEOUT_S", 60)
    run(scenario)


def test_a_stop_string_ends_its_sequence_while_other_outputs_are_queued(run, monkeypatch):
    async def scenario(engine, scheduler, shard):
        shard.model.script = [905]
        async with hold_write_open(engine), engine.generate(request(99, stop=["d w"])) as generation:
            (whole,) = await generation.collect()
            assert (whole.text, len(whole.tokens)) == (" worl", 2)
            assert len(generation.sequences[0].tokens) <= 3 + shard.model.info.max_drafts

    monkeypatch.setattr(output_queue, "_WRITE_TIMEOUT_S", 60)
    run(scenario)


def test_a_stream_gets_its_queued_tokens_before_an_error(run, monkeypatch):
    async def scenario(engine, scheduler, shard):
        async with hold_write_open(engine), engine.generate(request(999)) as generation:
            (sequence,) = generation.sequences
            while len(sequence.tokens) < 9:
                await asyncio.sleep(0.001)
            engine._fail(generation, UnavailableError("Stopped."))
            (event,) = await anext(generation)
            assert [token.id for token in event.tokens] == sequence.tokens[sequence.prompt_length :]
            with pytest.raises(UnavailableError):
                await anext(generation)

    monkeypatch.setattr(output_queue, "_WRITE_TIMEOUT_S", 60)
    run(scenario)


def test_a_write_that_never_ends_does_not_block_other_requests(run):
    async def scenario(engine, scheduler, shard):
        expected = await answer(engine, request(9))
        async with hold_write_open(engine):
            assert await answer(engine, request(9)) == expected

    run(scenario)


def test_a_bug_in_one_requests_output_fails_it_alone_and_logs_no_text(run, monkeypatch, caplog):
    def advance(choice, progress, advance=Choice.advance):
        if choice.sequence.prompt_length > 1:
            raise KeyError("words of the " + "output")
        return advance(choice, progress)

    async def scenario(engine, scheduler, shard):
        answers = (answer(engine, request(9, prompt)) for prompt in ([5], [5, 6]))
        good, bad = await asyncio.gather(*answers, return_exceptions=True)
        assert isinstance(good, str) and "internal error" in str(bad)

    monkeypatch.setattr(Choice, "advance", advance)
    run(scenario)
    assert "KeyError" in caplog.text and "words of the output" not in caplog.text


def test_shards_get_the_vocabulary_and_each_grammar_before_its_step(run):
    async def scenario(engine, scheduler, shard):
        constrained = Request(prompts=["Hi"], n=2, max_tokens=1, format=Format("regex", "a+"))
        async with engine.generate(constrained) as generation:
            await generation.collect()
        assert [admission.grammar for admission in shard.model.admissions] == shard.prepared * 2
        assert shard.vocabulary.size == 49152

    run(scenario)


def test_other_requests_pass_one_whose_grammar_the_shards_are_compiling_also_after_a_crash(run):
    async def scenario(engine, scheduler, shard):
        is_compiled = threading.Event()
        shard.compile_grammar = lambda grammar: is_compiled.wait(60)
        async with engine.generate(request(3, format=Format("regex", "b+"))) as generation:
            try:
                assert await answer(engine, request(3))
                engine._grammars.crash()
                engine._grammars.start()
                assert await answer(engine, request(3))
                assert not any(admission.grammar for admission in shard.model.admissions)
            finally:
                is_compiled.set()
            assert await generation.collect()

    run(scenario)


def test_only_idle_grammars_are_released_and_one_is_prepared_again_after_that(run, monkeypatch):
    async def scenario(engine, scheduler, shard):
        async with engine.generate(request(1, format=Format("regex", "pinned"))) as generation:
            await generation.collect()
            for pattern in "ccdec":
                await answer(engine, request(1, format=Format("regex", pattern)))
        assert [grammar.split("/")[1] for grammar in shard.prepared] == ["pinned", *"cdec"]
        assert [grammar.split("/")[1] for grammar in shard.released] == [*"cd"]

    monkeypatch.setattr(shard_grammars, "_MAX_IDLE_COUNT", 1)
    run(scenario)


def test_a_grammar_during_whose_compilation_the_shards_keep_crashing_fails_its_request(run):
    async def scenario(engine, scheduler, shard):
        loop, calls, is_over = asyncio.get_running_loop(), asyncio.Queue(), threading.Event()
        shard.compile_grammar = lambda grammar: (loop.call_soon_threadsafe(calls.put_nowait, grammar), is_over.wait(60))
        async with engine.generate(request(1, format=Format("regex", "f+"))) as generation:
            for _ in range(2):
                await calls.get()
                engine._grammars.crash()
                engine._grammars.start()
            is_over.set()
            with pytest.raises(GenerationError, match="grammar keeps crashing"):
                await generation.collect()

    run(scenario)


def test_a_grammar_whose_masks_take_too_long_fails_its_request_alone(run):
    async def scenario(engine, scheduler, shard):
        def run_step(step, run_step=shard.model.run):
            reply = run_step(step)
            for item in step.items:
                if shard.model.slots[item.slot].admission.grammar:
                    reply.grammar_seconds[item.slot] = jobs.GRAMMAR_BUDGET_S / 4
            return reply

        shard.model.run = run_step
        answers = answer(engine, request(99)), answer(engine, request(99, format=Format("regex", "g+")))
        text, error = await asyncio.gather(*answers, return_exceptions=True)
        assert isinstance(text, str) and isinstance(error, InvalidRequestError) and "CPU time" in str(error)

    run(scenario)


def test_long_outputs_take_turns_when_response_memory_is_full(run, parts, monkeypatch):
    async def scenario(engine, scheduler, shard):
        long = request(300, logprobs=True, top_logprobs=20)
        expected = await asyncio.create_task(answer(engine, long))
        await asyncio.sleep(0)  # The task's reservation is released in a callback.
        monkeypatch.setattr(budget, "free_bytes", 0)
        texts = await asyncio.gather(answer(engine, long), answer(engine, long))
        assert texts == [expected] * 2 and budget.free_bytes == 0
        assert len(shard.model.admissions) == 4, "The request that waited is admitted twice."

    budget = parts[2].response_memory
    monkeypatch.setattr("shoal_router.generation.RESERVED_OUTPUT_TOKENS", 50)
    run(scenario)


def test_a_large_batch_of_texts_takes_turns_with_a_small_one_and_can_be_cancelled(run):
    async def scenario(engine, scheduler, shard):
        texts = [([index, 1, 2, 3], [0, 0, 1, 1]) for index in range(POOLED_TOKENS_PER_PLACE // 4)]
        large = asyncio.create_task(engine.pool(texts))
        await asyncio.sleep(0)
        assert await engine.pool([([7], [])]) == [pooled([7])]
        assert len(shard.model.admissions) < 100
        assert await large == [pooled(*text) for text in texts]

        larger_than_the_queue = asyncio.create_task(engine.pool(texts * 3))
        await asyncio.sleep(0)
        with pytest.raises(OverloadedError):
            await engine.pool([([7], [])])
        larger_than_the_queue.cancel()
        await asyncio.wait([larger_than_the_queue])

    run(scenario, "embed")


def test_a_text_that_the_model_rejects_is_the_fault_of_its_request_alone(run):
    async def scenario(engine, scheduler, shard):
        pool = shard.model._pool
        shard.model._pool = lambda step: [
            Output(slot=output.slot, finish=FINISH_REJECTED) if output.pooled == pooled([9]) else output
            for output in pool(step)
        ]
        beside = asyncio.create_task(engine.pool([([7], [])]))
        with pytest.raises(InvalidRequestError, match="rejects the text at index 1"):
            await engine.pool([([8], []), ([9], []), ([10], [])])
        assert await beside == [pooled([7])]

    run(scenario, "classify")


@pytest.mark.parametrize("task", ["embed", "classify"])
def test_generating_is_refused_with_the_models_task(run, task):
    async def scenario(engine, scheduler, shard):
        with pytest.raises(InvalidRequestError, match=f"this one's is `{task}`"):
            await answer(engine, request(1))

    run(scenario, task)


def test_a_request_that_smaller_shards_cannot_hold_may_be_tried_elsewhere(run):
    async def scenario(engine, scheduler, shard):
        scheduler.start(shard_info(), 1)
        with pytest.raises(UnavailableError, match="outgrew"):
            await answer(engine, request(40))

    run(scenario)


def test_shards_that_last_only_by_hanging_are_not_reported_as_working(run, monkeypatch):
    async def scenario(engine, scheduler, shard):
        with shard._turn:
            answering = asyncio.create_task(answer(engine, request(3)))
            while not scheduler.in_flight:
                await asyncio.sleep(0)
            vouching = asyncio.create_task(recovery._vouch(engine, engine._shards))
            await asyncio.sleep(0.1)
            assert not reports
        await answering
        while not reports:
            await asyncio.sleep(0.01)
        vouching.cancel()

    reports = []
    monkeypatch.setattr(recovery, "_STABLE_S", 0.001)
    monkeypatch.setattr(recovery, "report", reports.append)
    run(scenario)
    assert reports == [Working()]


def test_the_default_step_timeout_allows_for_a_huge_model_on_a_cpu(parts):
    launch, capacity, _ = parts
    weights = 70e9
    huge = shard_info(weight_bytes=int(2 * weights), max_step_tokens=512)
    # At 10 GFLOP/s for each thread, which any processor with AVX2 beats.
    honest_s = 2 * weights * 512 / (launch.threads_per_shard * 10e9)
    assert step_timeout_s(launch, capacity, [huge], 0) > 5 * honest_s
    assert step_timeout_s(launch, capacity, [shard_info()], 0) == pytest.approx(LEAST_TIMEOUT_S, abs=1)
    assert step_timeout_s(launch, capacity, [shard_info()], 8) > LEAST_TIMEOUT_S + 8 * 120
