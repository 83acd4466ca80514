"""Grammars compile in worker processes, within limits, and end with their requests."""

import asyncio
import json

import psutil
import pytest
from chat_models import FAMILIES, WEATHER, ChatModel, ask
from pathological_grammars import (
    build_gbnf_chain,
    build_lark_chain,
    build_optional_chain,
    build_optional_properties,
    build_ref_chain,
)
from server import is_alive, wait_until_gone

from shoal_proto.errors import InvalidRequestError, ToolError, UnavailableError
from shoal_router.grammar_workers import pool
from shoal_router.grammar_workers.protocol import Limits
from shoal_router.request import Format, Tool


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ChatModel(tmp_path_factory.mktemp("model"), FAMILIES["qwen3"])


def get_fork_server(model):
    return psutil.Process(model.intake._grammar_workers.start()._process.pid)


async def wait_for_workers(model, count):
    async with asyncio.timeout(60):
        while len(workers := get_fork_server(model).children()) != count:
            await asyncio.sleep(0.01)
    return workers


def start_slow_requests(model, count):
    requests = (ask(format=build_gbnf_chain(10_000 + index)) for index in range(count))
    return [asyncio.create_task(model.intake.make_choices(request)) for request in requests]


@pytest.mark.parametrize("format", [build_ref_chain(1000), build_lark_chain(10_000)], ids=["refs", "rules"])
def test_a_grammar_that_crashes_the_compiler_is_refused(model, format):
    with pytest.raises(InvalidRequestError, match=r"`format` is too complex.*stack"):
        model.start(ask(format=format))
    assert model.allows(ask(format=Format("regex", "a")), "a")


def test_a_strict_tool_that_crashes_the_compiler_is_refused(model):
    schema = build_ref_chain(1000).value
    parameters = {"type": "object", "properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": schema["$defs"]}
    with pytest.raises(ToolError, match="`tools` is too complex"):
        model.start(ask(tools=[Tool("deep", parameters=parameters, strict=True)], truncate=9))


@pytest.mark.parametrize(
    ("format", "limits", "reason"),
    [
        (build_gbnf_chain(9999), Limits(0.3, 256 << 20), "0.3 s of CPU time"),
        (build_optional_chain(200_000), Limits(30, 32 << 20), "32 MiB of memory"),
    ],
    ids=["time", "memory"],
)
def test_a_refusal_names_the_exceeded_limit(model, monkeypatch, format, limits, reason):
    monkeypatch.setattr(pool, "MAX_LIMITS", limits)
    with pytest.raises(InvalidRequestError, match=f"takes more than {reason}"):
        model.start(ask(format=format, thinks=False))


@pytest.mark.parametrize("count", [500, 1500])
def test_a_schema_with_many_optional_properties_can_be_followed(model, count):
    request = ask(format=build_optional_properties(count))
    assert model.allows(request, json.dumps({"p7": "a", f"p{count - 1}": "b"}))


def test_slow_grammars_delay_no_other_request_and_end_when_cancelled(tmp_path, monkeypatch):
    async def main():
        slow_tasks = start_slow_requests(model, 2)
        workers = await wait_for_workers(model, 2)
        slow_tasks += start_slow_requests(model, 3)
        for request in (ask(), ask(format=Format("regex", "cold")), ask(tools=[WEATHER])):
            assert await model.intake.make_choices(request)
        assert not any(task.done() for task in slow_tasks) and all(map(is_alive, workers))
        for task in slow_tasks:
            task.cancel()
        await asyncio.wait(slow_tasks)
        await asyncio.to_thread(wait_until_gone, workers)

    model = ChatModel(tmp_path, FAMILIES["qwen3"])
    # Only cancellation can end the workers before the timeout.
    monkeypatch.setattr(pool, "MAX_LIMITS", Limits(600, 256 << 20))
    monkeypatch.setattr(pool, "FAST_LIMITS", Limits(0.5, 64 << 20))
    asyncio.run(main())


def test_concurrent_and_later_requests_with_one_grammar_share_a_compilation(model, monkeypatch):
    async def run_worker(self, job, limits, run_worker=pool.GrammarWorkerPool._run_worker):
        jobs.append(job)
        return await run_worker(self, job, limits)

    async def main():
        formats = [Format("json", json.loads('{"enum": ["shared", "shared"]}')) for _ in range(5)]
        await asyncio.gather(*(model.intake.make_choices(ask(format=format)) for format in formats))

    jobs = []
    monkeypatch.setattr(pool.GrammarWorkerPool, "_run_worker", run_worker)
    asyncio.run(main())
    assert model.allows(ask(format=Format("json", {"enum": ["shared"] * 2})), '"shared"')
    assert len(jobs) == 1


def test_a_worker_is_reused_and_dead_processes_are_replaced(tmp_path):
    model = ChatModel(tmp_path, FAMILIES["plain"])
    assert model.allows(ask(format=Format("regex", "a")), "a")
    fork_server = get_fork_server(model)
    (worker,) = fork_server.children()
    assert model.allows(ask(format=Format("regex", "b")), "b") and fork_server.children() == [worker]
    worker.kill()
    fork_server.kill()
    wait_until_gone([worker, fork_server])
    assert model.allows(ask(format=Format("regex", "c")), "c")


def test_closing_ends_every_process_and_fails_the_open_requests(tmp_path):
    async def main():
        tasks = start_slow_requests(model, 2)
        processes = [get_fork_server(model), *await wait_for_workers(model, 2)]
        model.intake.close()
        errors = await asyncio.gather(*tasks, return_exceptions=True)
        assert [type(error) for error in errors] == [UnavailableError] * 2
        return processes

    model = ChatModel(tmp_path, FAMILIES["plain"])
    wait_until_gone(asyncio.run(main()))
