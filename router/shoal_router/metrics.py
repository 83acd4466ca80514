"""Prometheus metrics, under TGI's names where it has one. No label takes its value from a client."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    UnknownMetricFamily,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from shoal_proto.errors import InvalidRequestError, OverloadedError, TemplateError, UnavailableError
from shoal_proto.shard_pb2 import StepReply
from shoal_router.capacity import Capacity
from shoal_router.scheduling.plan import Plan
from shoal_router.scheduling.scheduler import Scheduler

_SECONDS = [0.0001 * 1.5**power for power in range(1, 36)]
# The first that fits is taken.
_FAILURES: dict[type[BaseException], str] = {
    TemplateError: "template",
    InvalidRequestError: "validation",
    OverloadedError: "overloaded",
    UnavailableError: "incomplete",
    ConnectionError: "dropped",
    TimeoutError: "dropped",
    Exception: "generation",
    BaseException: "dropped",
}
_METHODS = ("decode", "prefill")
_DURATIONS = {
    "total": ("tgi_request_duration", "Seconds from a request's arrival to its last token."),
    "validation": ("tgi_request_validation_duration", "Seconds spent checking and tokenising."),
    "queue": ("tgi_request_queue_duration", "Seconds spent waiting for a first step."),
    "inference": ("tgi_request_inference_duration", "Seconds from a request's first step to its last token."),
    "per_token": ("tgi_request_mean_time_per_token_duration", "A request's inference seconds for each token."),
}
_STEP_PARTS = {
    "tgi_batch_inference_duration": "Seconds that a step took in all.",
    "tgi_batch_forward_duration": "Seconds that a step took on the shards.",
    "tgi_batch_filter_duration": "Seconds spent recording a step's reply.",
    "tgi_batch_decode_duration": "Seconds spent turning a step's tokens into text.",
}
# Of the latest step, in the mean of a step's time.
_STEP_WEIGHT = 0.1


def failure_label(error: BaseException) -> str:
    return next(label for kind, label in _FAILURES.items() if isinstance(error, kind))


class _Histogram:
    """The library's own walks its buckets and takes two locks, which is too much to do for every token."""

    def __init__(self, bounds: list[float]) -> None:
        self._bounds = bounds
        self._names = [*map(floatToGoString, bounds), "+Inf"]
        self._counts = [0] * len(self._names)
        self._sum = 0.0

    def observe(self, value: float, count: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += count
        self._sum += value * count

    def add_to(self, family: HistogramMetricFamily, *labels: str) -> None:
        family.add_metric(labels, list(zip(self._names, accumulate(self._counts), strict=True)), self._sum)


class Load(Collector):
    """The gauges, which are read from the scheduler and so cost nothing until they are scraped."""

    def __init__(self, scheduler: Scheduler, capacity: Capacity) -> None:
        self._scheduler, self._capacity = scheduler, capacity

    def collect(self) -> Iterator[Metric]:
        scheduler, pool = self._scheduler, self._scheduler.pool
        batch_tokens = sum(sequence.max_length for sequence in scheduler.running)
        batch_usage = len(scheduler.running) / max(1, scheduler.num_slots)
        for name, description, value in [
            ("tgi_queue_size", "Sequences waiting.", len(scheduler.waiting)),
            ("tgi_batch_current_size", "Sequences running.", len(scheduler.running)),
            ("tgi_batch_current_max_tokens", "Tokens that the running sequences may reach.", batch_tokens),
            ("tgi_batch_max_total_tokens", "Tokens that the KV cache holds.", self._capacity.cache_tokens),
            ("shoal_shards_up", "1 while the shards serve, and 0 while they are replaced.", scheduler.has_shards),
            ("shoal_batch_usage", "The share of the batch that is used.", batch_usage),
            ("shoal_kv_pages", "Pages in the KV cache.", pool.num_pages),
            ("shoal_kv_pages_used", "Pages that running sequences hold.", pool.num_held),
            ("shoal_kv_pages_cached", "Pages kept only for the prefix cache.", pool.num_idle),
            ("shoal_kv_cache_usage", "The share of the pages that is used.", pool.num_held / max(1, pool.num_pages)),
        ]:
            yield GaugeMetricFamily(name, description, value)
        # The names of the labels are those that the Gateway API Inference Extension reads.
        sizes = GaugeMetricFamily("shoal_cache_config_info", "The KV cache.", labels=["block_size", "num_gpu_blocks"])
        sizes.add_metric([str(scheduler.page_tokens), str(pool.num_pages)], 1)
        yield sizes


class Metrics(Collector):
    """Only the event loop's thread may use it."""

    def __init__(self, scheduler: Scheduler, capacity: Capacity) -> None:
        self._scheduler = scheduler
        self._load = Load(scheduler, capacity)
        self.num_requests = self.num_successes = self.num_restarts = 0
        self.num_failures = dict.fromkeys(_FAILURES.values(), 0)
        self.num_prompt_tokens = self.num_cached_tokens = self.num_generated_tokens = 0
        # A moving mean of a step's time on the shards.
        self.step_s = 0.0
        self._num_drafts = self._num_accepted_drafts = 0
        self._num_good_steps = dict.fromkeys(_METHODS, 0)
        self._num_lost_steps = dict.fromkeys(_METHODS, 0)
        # Prompts always join as TGI's do when it feeds them in chunks.
        self._num_joins = {"chunking": 0, "backpressure": 0, "wait_exceeded": 0}

        self._histograms: dict[tuple[str, str], dict[tuple[str, ...], _Histogram]] = {}
        new = self._histogram
        inputs, totals = _even_buckets(capacity.max_input_tokens), _even_buckets(capacity.max_total_tokens)
        self.durations = {part: new(*described) for part, described in _DURATIONS.items()}
        self.first_token = new("shoal_first_token_seconds", "From a request's arrival to its first token.")
        self.token_gap = new("shoal_token_gap_seconds", "From one step that gives a choice tokens to the next.")
        self.input_length = new("tgi_request_input_length", "Tokens in a prompt.", inputs)
        self.generated_tokens = new("tgi_request_generated_tokens", "Tokens in an output.", totals)
        self.max_new_tokens = new("tgi_request_max_new_tokens", "Tokens that an output may have.", totals)
        self.drafted_tokens = new("tgi_request_skipped_tokens", "A request's tokens from drafts.", [0, *totals])
        self._step_size = new("tgi_batch_next_size", "Sequences in a step.", [2**power for power in range(11)])
        self._step_parts = {each: [new(*part, _SECONDS, each) for part in _STEP_PARTS.items()] for each in _METHODS}
        self._join_seconds = new("tgi_batch_concat_duration", "Seconds spent planning a join.", _SECONDS, "decode")

    def observe_plan(self, plan: Plan, planning_s: float) -> None:
        if 0 < len(plan.step.admissions) < len(plan.step.items):
            self._num_joins["chunking"] += 1
            self._join_seconds.observe(planning_s)

    def observe_step(self, plan: Plan, reply: StepReply, recording_s: float, text_s: float) -> None:
        method = _METHODS[plan.feeds_prompt]
        self._num_good_steps[method] += 1
        parts_s = reply.seconds, recording_s, text_s
        for histogram, seconds in zip(self._step_parts[method], (sum(parts_s), *parts_s), strict=True):
            histogram.observe(seconds)
        self.step_s += (reply.seconds - self.step_s) * (_STEP_WEIGHT if self.step_s else 1)
        self._num_drafts += reply.drafts_proposed
        self._num_accepted_drafts += reply.drafts_accepted
        self._step_size.observe(len(plan.step.items))

    def observe_loss(self) -> None:
        for plan in self._scheduler.in_flight:
            self._num_lost_steps[_METHODS[plan.feeds_prompt]] += 1

    def render(self) -> bytes:
        return self.render_load() + generate_latest(self)

    def render_load(self) -> bytes:
        """Only the gauges, for a balancer that asks many times a second."""
        return generate_latest(self._load)

    def collect(self) -> Iterator[Metric]:
        # Untyped, because the library adds `_total` to a counter's name and TGI's dashboards ask for the bare one.
        yield UnknownMetricFamily("tgi_request_count", "Requests received.", self.num_requests)
        yield UnknownMetricFamily("tgi_request_success", "Requests answered in full.", self.num_successes)
        yield _labelled("tgi_request_failure", "Requests that failed.", "err", self.num_failures)
        good, lost = self._num_good_steps, self._num_lost_steps
        yield _labelled("tgi_batch_inference_count", "Steps run.", "method", {m: good[m] + lost[m] for m in _METHODS})
        yield _labelled("tgi_batch_inference_success", "Steps answered.", "method", good)
        yield _labelled("tgi_batch_inference_failure", "Steps lost with their shards.", "method", lost)
        yield _labelled("tgi_batch_concat", "Steps in which prompts joined a batch.", "reason", self._num_joins)
        for name, description, value in [
            ("shoal_prompt_tokens", "Prompt tokens admitted.", self.num_prompt_tokens),
            ("shoal_prefix_hit_tokens", "Prompt tokens found in the prefix cache.", self.num_cached_tokens),
            ("shoal_generated_tokens", "Tokens generated.", self.num_generated_tokens),
            ("shoal_drafts_proposed", "Draft tokens that the model checked.", self._num_drafts),
            ("shoal_drafts_accepted", "Draft tokens that were right.", self._num_accepted_drafts),
            ("shoal_preemptions", "Times that a sequence gave up its pages.", self._scheduler.num_preemptions),
            ("shoal_shard_restarts", "Times that new shards took over.", self.num_restarts),
        ]:
            yield CounterMetricFamily(name, description, value)
        for (name, description), histograms in self._histograms.items():
            family = HistogramMetricFamily(name, description, labels=["method"])
            for method, histogram in histograms.items():
                histogram.add_to(family, *method)
            yield family

    def _histogram(self, name: str, description: str, bounds: list[float] = _SECONDS, *method: str) -> _Histogram:
        return self._histograms.setdefault((name, description), {}).setdefault(method, _Histogram(bounds))


def _even_buckets(most: int) -> list[float]:
    return [most * step / 100 for step in range(1, 101)]


def _labelled(name: str, description: str, label: str, counts: dict[str, int]) -> Metric:
    family = UnknownMetricFamily(name, description, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
