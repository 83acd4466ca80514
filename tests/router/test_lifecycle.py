import json
import socket
from contextlib import closing

import grpc
import psutil
import pytest
from fake_server import FakeServer, parse_events
from fake_shard import GRAMMAR_FAILED, FakeShard, shard_info
from msgspec.structs import replace
from server import MODEL, request_at_once, wait_for

from shoal_proto.errors import StartupError
from shoal_proto.model import describe_model
from shoal_proto.settings import Settings
from shoal_router.capacity import work_out_capacity

IDLE = {"tgi_batch_current_size": 0, "tgi_queue_size": 0, "shoal_kv_pages_used": 0}


def completion(prompt="Hi", **options):
    return "/v1/completions", {"prompt": prompt, **options}


def test_start_up_sizes_everything_by_the_smallest_shard():
    with FakeServer(shards=[{"max_pages": 50}, {"max_pages": 40}]) as server:
        info = server.json("/info")
        assert [shard.num_pages for shard in server.shards] == [40, 40]
        assert (info["max_total_tokens"], info["max_input_tokens"], info["kv_cache_bytes"]) == (640, 639, 81920)
        assert (info["model_id"], info["runtime"], info["grpc_port"]) == (MODEL, "CPU_TP2_PP1_EP1", server.grpc_port)
        assert [(shard["rank"], shard["weight_bytes"]) for shard in info["shards"]] == [(0, 1 << 20), (1, 1 << 20)]
        budget, _ready = server.log.splitlines()
        assert "budget 1.00 GiB: weights 2.0 MiB" in budget and "640 tokens" in budget
        # A request may fill the whole cache.
        assert server.json(*completion([5] * 600))["usage"]["total_tokens"] == 640
        wait_for(lambda: server.shards[1].num_steps == server.shards[0].num_steps)


@pytest.mark.skipif(not psutil.LINUX, reason="reads the process's memory map")
def test_the_router_does_not_load_torch(router):
    libraries = [mapping.path for mapping in psutil.Process(router.process.pid).memory_maps()]
    assert any("tokenizers" in path for path in libraries)
    assert not any("libtorch" in path for path in libraries)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"max_total_tokens": 9000}, "model's 8192"),
        ({"max_total_tokens": 5000}, "--kv-cache-memory"),
        ({"max_total_tokens": 100, "max_input_tokens": 100}, "--max-input-tokens"),
        ({"max_total_tokens": 101, "max_batch_total_tokens": 100}, "--max-batch-total-tokens"),
        ({"max_pages": 0}, "--kv-cache-memory"),
    ],
)
def test_limits_that_cannot_be_honoured_stop_start_up(router, settings, complaint):
    shard = shard_info(max_pages=settings.pop("max_pages", 256))
    launch = replace(router.launch, settings=Settings(model_id=MODEL, **settings))
    with pytest.raises(StartupError, match=complaint):
        work_out_capacity(launch, describe_model(launch.model_folder), [shard])


@pytest.mark.parametrize(("setting", "flag"), [("port", "--port"), ("grpc_port", "--grpc-port")])
def test_a_port_in_use_stops_start_up(setting, flag):
    taken = socket.create_server(("127.0.0.1", 0), reuse_port=True)
    with taken, FakeServer(**{setting: taken.getsockname()[1]}) as server:
        assert server.process.wait(30) == 1
        _budget, line = server.log.splitlines()
        assert flag in line and "in use" in line


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("request_options", "state"),
    [
        ({}, {"tgi_batch_current_size": 1}),
        ({"prompt": [9] * 1000, "echo": True, "logprobs": 0}, {"shoal_kv_pages_used": 63}),
        ({"n": 20}, {"tgi_queue_size": 4}),
    ],
    ids=["decoding", "prefilling", "queued"],
)
def test_a_disconnect_frees_everything(router, request_options, state, stream):
    before = router.metrics()
    with router.slowly(0.1):
        with closing(router.send(*completion(stream=stream, **request_options))):
            router.wait_for_metrics(**state)
        router.wait_for_metrics(**IDLE)
    after = router.metrics()
    assert after["tgi_request_failure:dropped"] == before["tgi_request_failure:dropped"] + 1
    assert after["tgi_request_success"] == before["tgi_request_success"]


def test_a_full_queue_refuses_at_once_and_recovers():
    with FakeServer(max_concurrent_requests=2) as server:
        with server.slowly(), closing(server.send(*completion(n=2))):
            server.wait_for_metrics(tgi_batch_current_size=2)
            response = server.fetch(*completion())
            assert (response.status, response.getheader("Retry-After")) == (429, "1")
            overloaded = {"error": "Model is overloaded", "error_type": "overloaded"}
            assert server.json("/generate", {"inputs": "Hi"}, 429) == overloaded
            assert server.events("/generate_stream", {"inputs": "Hi"}) == [overloaded]
            assert server.json(*completion(n=3), 400)["error"]["param"] == "n", "it could never fit"
        server.wait_for_metrics(**IDLE)
        server.json(*completion(n=2, max_tokens=1))


def test_sigterm_refuses_new_work_and_lets_running_requests_finish():
    with FakeServer() as server:
        assert server.fetch("/health").status == 200
        with server.slowly(0.2):
            connection = server.enter_context(closing(server.send(*completion(max_tokens=200))))
            server.wait_for_metrics(tgi_batch_current_size=1)
            server.process.terminate()
            wait_for(lambda: server.fetch("/health").status == 503)
            assert server.fetch("/live").status == 200
            server.json(*completion(), 503)
        assert b'"completion_tokens":200' in connection.getresponse().read()
        assert server.process.wait(30) == 0
        assert len(server.log.splitlines()) == 2


def test_requests_that_miss_the_deadline_for_stopping_get_an_error():
    with FakeServer(shards=[{}, {}], graceful_termination_timeout=0.1) as server, server.slowly(0.05):
        whole, stream = (
            server.enter_context(closing(server.send(*completion(stream=stream)))) for stream in (False, True)
        )
        server.wait_for_metrics(tgi_batch_current_size=2)
        server.process.terminate()
        assert whole.getresponse().status >= 500
        assert "stopped" in parse_events(stream.getresponse().read().decode())[-1]["error"]["message"]
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


def test_requests_carry_on_with_shards_of_other_sizes_as_far_as_they_fit():
    options = {"max_tokens": 150, "seed": 1, "logprobs": 2, "echo": True}
    with FakeServer(shards=[{}, {}], max_batch_total_tokens=1000) as server:
        assert (server.shards[0].num_pages, server.json("/info")["max_total_tokens"]) == (63, 1000)
        expected = server.json(*completion(**options))["choices"]
        server.shards[0].step_delay_s = 0.05
        running = server.enter_context(closing(server.send(*completion(**options))))
        too_long = server.enter_context(closing(server.send(*completion([5] * 300))))
        server.wait_for_metrics(tgi_batch_current_size=2)
        server.stop_shards()
        queued = server.enter_context(closing(server.send(*completion(**options))))
        server.wait_for_metrics(tgi_batch_current_size=0, tgi_queue_size=3, shoal_shards_up=0)
        assert server.fetch("/health").status == server.fetch("/live").status == 200

        server.start_shards(*[{"pid": 7, "max_pages": 20, "max_step_tokens": 9, "max_drafts": 1}] * 2)
        for connection in (running, queued):
            assert json.load(connection.getresponse())["choices"] == expected
        assert "outgrew the KV cache" in json.load(too_long.getresponse())["error"]["message"]
        server.wait_for_metrics(**IDLE, shoal_kv_pages=20, shoal_shard_restarts_total=1, shoal_shards_up=1)
        assert "Traceback" not in server.log


def test_a_recovery_outlasts_a_call_that_a_stopping_shard_cancels(monkeypatch):
    answer = FakeShard.Info

    def cancel_once(shard, request, context):
        if not vars(shard).get("has_cancelled"):
            shard.has_cancelled = True
            context.abort(grpc.StatusCode.CANCELLED, "Stopping.")
        return answer(shard, request, context)

    with FakeServer() as server:
        server.stop_shards()
        monkeypatch.setattr(FakeShard, "Info", cancel_once)
        server.start_shards({})
        server.wait_for_metrics(shoal_shard_restarts_total=1, shoal_shards_up=1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_that_cannot_go_on_fails_its_request(router, stream):
    with router.saying("One", GRAMMAR_FAILED):
        response = router.fetch(*completion(stream=stream))
    assert "format cannot be followed" in response.text
    assert response.status == (200 if stream else 400)
    router.wait_for_metrics(**IDLE)


def test_metrics_count_each_request_once_and_clients_add_no_series(router):
    before = router.metrics()
    router.json(*completion([777] * 40, max_tokens=3, n=2, model="a name of my own"))
    router.json(*completion(top_p=7), 400)
    assert router.fetch("/no/such/path").status == 404
    after = router.metrics()
    assert after.keys() == before.keys()
    expected = {
        "tgi_request_count": 2,
        "tgi_request_success": 1,
        "tgi_request_failure:validation": 1,
        "tgi_request_duration_count": 1,
        "tgi_request_generated_tokens_sum": 6,
        "shoal_generated_tokens_total": 6,
        "shoal_prompt_tokens_total": 80,
        "shoal_prefix_hit_tokens_total": 32,
    }
    assert {name: after[name] - before[name] for name in expected} == expected


def test_every_metric_of_tgi_is_there(router):
    router.json(*completion(max_tokens=3))
    request = "duration validation_duration queue_duration inference_duration mean_time_per_token_duration"
    request += " input_length generated_tokens max_new_tokens skipped_tokens"
    histograms = [f"request_{name}_count" for name in request.split()] + ["batch_next_size_count"]
    steps = [f"batch_{part}_duration_count" for part in ("inference", "forward", "decode", "filter")]
    steps += ["batch_inference_count", "batch_inference_success"]
    counted = [*histograms, *(f"{name}:{method}" for name in steps for method in ("prefill", "decode"))]
    counted += ["request_count", "request_success", "batch_max_total_tokens"]
    others = ["queue_size", "batch_current_size", "batch_current_max_tokens", "batch_concat_duration_count:decode"]
    others += [f"batch_inference_failure:{method}" for method in ("prefill", "decode")]
    others += [f"batch_concat:{reason}" for reason in ("backpressure", "wait_exceeded", "chunking")]
    failures = "validation overloaded template generation incomplete dropped"
    others += [f"request_failure:{failure}" for failure in failures.split()]
    metrics = router.metrics()
    assert [name for name in counted if not metrics.get(f"tgi_{name}")] == []
    assert [name for name in others if f"tgi_{name}" not in metrics] == []


def test_each_of_two_thousand_connections_is_served_or_refused(router):
    statuses = request_at_once(f"http://127.0.0.1:{router.port}", 2000)
    assert statuses.keys() <= {200, 429} and statuses[200] >= 1024
    router.wait_for_metrics(**IDLE)


@pytest.mark.parametrize(("salt", "num_cached"), [("ours", 32), ("theirs", 0), (None, 0)])
def test_only_requests_with_one_salt_share_a_prefix(router, salt, num_cached):
    prompt = [1000 + len(salt or "")] * 40
    router.json(*completion(prompt, max_tokens=1, cache_salt="ours"))
    usage = router.json(*completion(prompt, max_tokens=1, cache_salt=salt))["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == num_cached
