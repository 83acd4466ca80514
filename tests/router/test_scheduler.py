import random
from collections import defaultdict, deque

import pytest
from fake_shard import POISON, FakeModel, PoisonedError, pooled, shard_info

from shoal_launcher.supervisor import MAX_RESTARTS
from shoal_proto import shard_pb2 as pb
from shoal_router.scheduling.pages import PagePool
from shoal_router.scheduling.plan import MAX_STEP_ADMITTED_TOKENS, MAX_STEP_PAYLOAD_BYTES
from shoal_router.scheduling.pooling import PoolingScheduler
from shoal_router.scheduling.scheduler import Scheduler
from shoal_router.scheduling.sequence import Content, Sequence

UNSCORABLE = 98


class Rig:
    """The real scheduler and a fake shard, which runs each step only when its reply is asked for."""

    def __init__(self, seed=0, scheduler=None, **shard):
        self.scheduler = scheduler or Scheduler()
        self.steps = []
        self.scores = defaultdict(list)
        self.finishes = {}
        self.pooled = {}
        self.convicts = []
        self.num_crashes = 0
        # As the launcher counts them: in a row, with no working shards between.
        self.num_restarts = self.most_restarts = 0
        self._seed, self._shard = seed, {"page_tokens": 4, "max_drafts": 0} | shard
        self._start()

    def _start(self):
        info = shard_info(**self._shard)
        self.scheduler.start(info, info.max_pages)
        self.model = FakeModel(info, vocabulary=range(12), seed=self._seed)
        self.model.poison, self.model.unscorable_token = POISON, UNSCORABLE
        self.unanswered = deque()

    def crash(self, **shard):
        self.num_crashes += 1
        self.num_restarts = 1 if self.scheduler.shards_work else self.num_restarts + 1
        self.most_restarts = max(self.most_restarts, self.num_restarts)
        self.scheduler.crash()
        self.scheduler.audit()
        assert not self.scheduler.running and not self.scheduler.pool.num_held
        self._shard |= shard
        self._start()

    def add(self, prompt, max_tokens, end_tokens=(), seed=0, top_logprobs=0, **options):
        sampling = pb.Sampling(temperature=1, seed=seed, top_logprobs=top_logprobs)
        sequence = Sequence(list(prompt), len(prompt) + max_tokens, list(end_tokens), sampling, **options)
        self.scheduler.add(sequence)
        return sequence

    def send(self):
        if plan := self.scheduler.plan():
            self.unanswered.append(plan.step)
            self.steps.append(plan.step)
        self.scheduler.audit()
        return plan and plan.step

    def receive(self):
        try:
            reply = self.model.run(self.unanswered.popleft())
        except PoisonedError:
            self.crash()
            return
        for progress in self.scheduler.update(reply):
            sequence = progress.sequence
            assert sequence not in self.finishes
            self.scores[sequence] += [(score.id, score.logprob, *score.top_ids) for score in progress.scores or ()]
            if progress.finish:
                self.finishes[sequence], self.pooled[sequence] = progress.finish, progress.pooled
        if convict := self.scheduler.suspects.convicted:
            self.convicts.append(convict)
            self.scheduler.remove(convict)
        self.scheduler.audit()

    def tick(self):
        while len(self.unanswered) < 2 and self.send():
            pass
        if self.unanswered:
            self.receive()

    def run(self):
        for _ in range(20_000):
            if not (self.scheduler.waiting or self.scheduler.running or self.unanswered):
                assert self.scheduler.pool.num_held == 0
                return
            self.tick()
        pytest.fail("the scheduler makes no progress")

    def answer(self, sequence):
        return sequence.tokens, self.scores[sequence], self.finishes[sequence]


def undisturbed(**request):
    rig = Rig(max_step_tokens=1000)
    sequence = rig.add(**request)
    rig.run()
    return rig.answer(sequence)


def allowances(step):
    return [item.allowance for item in step.items]


def image(start, name):
    return pb.Image(start=start, end=start + 1, digest=name.encode())


def random_sizes(rng):
    return {
        "max_pages": rng.choice([14, 20, 40]),
        "max_slots": rng.choice([1, 3, 8, 8]),
        "max_step_tokens": rng.choice([2, 7, 16, 64]),
        "max_drafts": rng.choice([0, 2, 7]),
        "mixed_prompt_tokens": rng.choice([3, 64]),
    }


def churn(seed):
    """Random arrivals, cancellations, pauses and crashes on a small cache, with some requests that kill the shard.

    Every other answer must be that of its request run alone.
    """
    rng = random.Random(seed)
    rig = Rig(seed, **random_sizes(rng))
    # A third crash could make a bystander look exactly like a killer.
    crashes_left = 2
    # Equal pages turn up at different places, where they must not be shared.
    texts = [[token for _ in range(8) for token in [rng.randrange(3)] * 4] for _ in range(3)]
    requests, cancelled = {}, set()
    for _ in range(250):
        action = rng.random()
        if action < 0.15:
            # Prompts share their starts with one another, and with earlier answers.
            source = rng.choice(texts + [sequence.tokens for sequence in requests if POISON not in sequence.tokens])
            request = {
                "prompt": source[: rng.randint(1, 28)] + [rng.randrange(12) for _ in range(rng.choice([0, 0, 3]))],
                "max_tokens": rng.randint(1, 25),
                "end_tokens": rng.choice([[], [], [0]]),
                "scores_prompt": rng.random() < 0.4,
                "top_logprobs": rng.choice([0, 0, 0, 2]),
                "is_streamed": rng.random() < 0.5,
                "seed": rng.randrange(3),
            }
            if rng.random() < 0.2:
                request["images"] = [image(min(6, len(request["prompt"]) - 1), rng.choice("ab"))]
            if rng.random() < 0.05:
                request["prompt"][rng.randrange(len(request["prompt"]))] = UNSCORABLE
            if seed % 2 and rng.random() < 0.07 and UNSCORABLE not in request["prompt"]:
                request["prompt"][-1] = POISON
            requests[rig.add(**request)] = request
        elif action < 0.2 and requests:
            victim = rng.choice([*filter(requests.get, rig.scheduler.running), rng.choice(list(requests))])
            rig.scheduler.remove(victim)
            cancelled.add(victim)
        elif action < 0.21 and rig.scheduler.running:
            if (paused := rng.choice(list(rig.scheduler.running))) in requests:
                rig.scheduler.remove(paused)
                rig.scheduler.add(paused)
        elif action < 0.23 and crashes_left and not seed % 2:
            crashes_left -= 1
            rig.crash(**random_sizes(rng))
        elif action < 0.6 and len(rig.unanswered) < 3:
            rig.send()
        elif rig.unanswered:
            rig.receive()
    rig.run()

    assert rig.most_restarts <= 3
    for sequence, request in requests.items():
        assert (sequence in rig.convicts) == (POISON in sequence.tokens) or sequence in cancelled
        if POISON in sequence.tokens:
            continue
        expected = undisturbed(**request)
        if sequence in cancelled:
            assert sequence.tokens == expected[0][: len(sequence.tokens)]
        else:
            assert rig.answer(sequence) == expected
            if UNSCORABLE not in request["prompt"]:
                assert len(rig.scores[sequence]) == (len(request["prompt"]) - 1) * request["scores_prompt"]
    return rig


def test_no_disturbance_changes_an_answer():
    rigs = [churn(seed) for seed in range(80)]
    assert sum(rig.scheduler.num_preemptions for rig in rigs) > 80
    assert sum(rig.num_crashes for rig in rigs) > 100
    assert sum(len(rig.convicts) for rig in rigs) > 20
    assert sum(each.num_cached > 0 for rig in rigs for step in rig.steps for each in step.admissions) > 100
    assert sum(bool(each.num_cached) for rig in rigs for each, scores in rig.scores.items() if scores) > 100
    assert sum(pb.FINISH_NOT_FINITE in rig.finishes.values() for rig in rigs) > 20
    assert sum(len(step.copies) for rig in rigs for step in rig.steps) > 100


def start_with_the_old_cache(self, shard, num_pages, start=Scheduler.start):
    old = self.pool
    start(self, shard, num_pages)
    self.pool = old if old.num_pages == num_pages else self.pool


@pytest.mark.parametrize(
    ("target", "fault"),
    [
        ("scheduling.sequence.page_key", lambda previous_key, cues: repr(cues).encode()),
        ("scheduling.sequence.Sequence.cues", lambda self, start, end: self.tokens[start:end]),
        ("scheduling.scores.Scores.can_lend", lambda self, sequence, num_shared: True),
        ("scheduling.scheduler.Scheduler.start", start_with_the_old_cache),
        ("scheduling.pages.PagePool.release", lambda self, pages, release=PagePool.release: release(self, pages[1:])),
        (
            "scheduling.scheduler.Scheduler._publish",
            lambda self, seat, num_certain, publish=Scheduler._publish: publish(self, seat, len(seat.sequence.tokens)),
        ),
    ],
    ids=[
        "unchained keys",
        "images ignored",
        "any scores lent",
        "cache outlives its shards",
        "leaked page",
        "page shared before it is filled",
    ],
)
def test_the_churn_notices_a_broken_scheduler(monkeypatch, target, fault):
    monkeypatch.setattr(f"shoal_router.{target}", fault)
    with pytest.raises(AssertionError):
        for seed in range(80):
            churn(seed)


def test_running_sequences_come_before_prompt_chunks_and_drafts_come_last():
    rig = Rig(max_step_tokens=8, max_drafts=3)
    rig.add([1], 50)
    rig.send()
    rig.add(range(2, 21), 50)
    assert [allowances(rig.send()) for _ in range(4)] == [[7, 1], [7, 1], [5, 3], [4, 4]]


def test_requests_that_arrive_together_share_their_prompt_within_one_step():
    rig = Rig()
    for seed in range(3):
        rig.add(range(10), 5, seed=seed)
    step = rig.send()
    assert [admission.num_cached for admission in step.admissions] == [0, 8, 8]
    assert [list(item.new_pages) for item in step.items] == [[0, 1, 2], [0, 1, 3], [0, 1, 4]]


def test_part_of_a_page_is_copied_once_an_earlier_step_has_filled_it():
    rig = Rig()
    rig.add([1, 2, 3, 4, 5, 6, 7, 8, 9], 1)
    rig.add([1, 2, 3, 4, 5, 6, 0, 0], 1)
    assert [admission.num_cached for admission in rig.send().admissions] == [0, 4]
    later = rig.add([1, 2, 3, 4, 5, 6, 3, 3], 2)
    assert [admission.num_cached for admission in rig.send().admissions] == [6]
    rig.run()
    assert rig.answer(later) == undisturbed(prompt=[1, 2, 3, 4, 5, 6, 3, 3], max_tokens=2)


def test_a_prompt_goes_in_small_chunks_only_beside_running_sequences():
    rig = Rig(max_step_tokens=40, mixed_prompt_tokens=6)
    rig.add(range(30), 5)
    assert allowances(rig.send()) == [30]
    rig.add(range(50, 80), 5)
    assert allowances(rig.send()) == [6, 1]


@pytest.mark.parametrize(("prompt_length", "chunks"), [(100, [39, 39]), (300, [39, 6])])
def test_beside_sequences_that_nobody_watches_only_a_long_prompt_goes_in_small_chunks(prompt_length, chunks):
    rig = Rig(max_step_tokens=40, mixed_prompt_tokens=6)
    rig.add([1], 5, is_streamed=False)
    rig.send()
    rig.add([2] * prompt_length, 5)
    assert [allowances(rig.send())[0] for _ in chunks] == chunks


def test_scored_prompts_share_their_context_within_one_step_even_if_the_first_is_withdrawn():
    rig = Rig()
    options = [[1, 1], [2, 2, 2], [3]]
    requests = [{"prompt": [*range(10), *option], "max_tokens": 1, "scores_prompt": True} for option in options]
    first, *others = (rig.add(**request) for request in requests)
    assert [admission.num_cached for admission in rig.send().admissions] == [0, 8, 8]
    rig.scheduler.remove(first)
    rig.run()
    assert list(map(rig.answer, others)) == [undisturbed(**request) for request in requests[1:]]


def test_many_cached_prompts_are_spread_over_steps():
    rig = Rig(page_tokens=1024, max_step_tokens=MAX_STEP_ADMITTED_TOKENS)
    for _ in range(6):
        rig.add([1] * (MAX_STEP_ADMITTED_TOKENS // 4), 1)
    assert [len(rig.send().admissions) for _ in range(2)] == [4, 2]


def test_a_next_turn_finds_the_last_answer_unless_it_needs_scores_that_were_never_made():
    rig = Rig(max_drafts=3)
    first = rig.add(range(5), 12)
    rig.run()
    rig.add([*first.tokens, 1, 2], 1)
    rig.add([*first.tokens, 1, 2], 1, scores_prompt=True)
    assert [admission.num_cached for admission in rig.send().admissions] == [16, 0]


def test_the_newest_sequence_is_preempted():
    rig = Rig(max_pages=8)
    oldest, newest = rig.add([1] * 4, 24), rig.add([2] * 4, 24)
    while not rig.scheduler.num_preemptions:
        rig.tick()
    assert (list(rig.scheduler.running), list(rig.scheduler.waiting)) == ([oldest], [newest])


def test_scores_are_complete_and_unrepeated_after_a_preemption_in_mid_prompt():
    rig = Rig(max_pages=12, max_step_tokens=2)
    rig.add([1], 40)
    request = {"prompt": list(range(32)), "max_tokens": 2, "scores_prompt": True}
    scored = rig.add(**request)
    while not rig.scheduler.num_preemptions:
        rig.tick()
    assert 0 < len(rig.scores[scored]) < 31
    rig.run()
    assert rig.answer(scored) == undisturbed(**request)


@pytest.mark.parametrize("scores_prompt", [False, True])
def test_a_prompt_that_fails_while_it_is_scored_leaves_no_unfilled_page_or_missing_score(scores_prompt):
    rig, prompt = Rig(max_step_tokens=12), [1, 2, UNSCORABLE, *range(14)]
    failed = rig.add(prompt, 2, scores_prompt=True)
    twin = rig.add(prompt, 2, scores_prompt=scores_prompt)
    rig.run()
    assert rig.finishes[failed] == pb.FINISH_NOT_FINITE
    assert rig.model.admissions[1].num_cached == 16
    assert rig.answer(twin) == undisturbed(prompt=prompt, max_tokens=2, scores_prompt=scores_prompt)


@pytest.mark.parametrize("seed", range(10))
def test_drafts_preempt_nothing_when_the_sequences_themselves_fit(seed):
    rig = Rig(seed, max_pages=12, max_drafts=7)
    for token in range(3):
        rig.add([token], 16)
    rig.run()
    assert rig.scheduler.num_preemptions == 0
    assert max(max(allowances(step)) for step in rig.steps) == 8


@pytest.mark.parametrize(
    ("first", "second", "num_cached"),
    [
        ({}, {}, 14),
        ({"cache_salt": "a"}, {"cache_salt": "a"}, 14),
        ({"cache_salt": "a"}, {"cache_salt": "b"}, 0),
        ({"cache_salt": ""}, {}, 0),
        ({"images": [image(6, "a")]}, {"images": [image(6, "a")]}, 14),
        ({"images": [image(6, "a")]}, {"images": [image(6, "b")]}, 6),
        ({"images": [image(6, "a")]}, {"images": [image(7, "a")]}, 6),
        ({"images": [image(4, "a")]}, {}, 4),
    ],
)
def test_pages_and_parts_of_pages_are_shared_only_under_one_salt_and_up_to_another_image(first, second, num_cached):
    rig = Rig()
    rig.add(range(17), 1, **first)
    rig.run()
    rig.add(range(15), 1, **second)
    assert rig.send().admissions[0].num_cached == num_cached


def test_large_images_that_are_cached_are_spread_over_steps():
    rig, photo = Rig(), pb.Image(start=0, end=1, file=bytes(MAX_STEP_PAYLOAD_BYTES // 2))
    rig.add(range(5), 1, images=[photo])
    rig.run()
    for _ in range(3):
        rig.add(range(5), 1, images=[photo])
    assert [len(rig.send().admissions) for _ in range(2)] == [2, 1]


def test_while_an_image_is_encoded_texts_pass_and_other_images_wait_for_its_pages():
    rig = Rig()
    for seed in range(2):
        rig.add(range(13), 1, images=[image(2, "a")], seed=seed)
    rig.add([9] * 5, 1)
    rig.run()
    assert list(map(allowances, rig.steps)) == [[2, 5], [0], [0], [0], [11, 1]]


def test_nothing_is_shared_without_prefix_caching():
    rig = Rig(scheduler=Scheduler(shares_prefixes=False))
    for _ in range(2):
        rig.add(range(17), 1)
        rig.run()
    assert [admission.num_cached for admission in rig.model.admissions] == [0, 0]


def test_an_admission_carries_the_grammar_and_the_images_after_a_crash_too():
    rig = Rig()
    sequence = rig.add(range(9), 9, grammar="start: /a+/", images=[image(2, "a")])
    while len(sequence.tokens) < 11:
        rig.tick()
    rig.crash()
    (admission,) = rig.send().admissions
    assert (admission.grammar, list(admission.images)) == ("start: /a+/", [image(2, "a")])
    assert (admission.prompt_length, len(admission.tokens)) == (9, 11)


@pytest.mark.parametrize(("num_bystanders", "num_crashes"), [(0, 3), (5, 4)])
def test_a_killer_is_convicted_after_two_crashes_in_isolation(num_bystanders, num_crashes):
    rig = Rig()
    for token in range(num_bystanders):
        rig.add([token], 30)
    killer = rig.add([1, POISON], 30)
    rig.run()
    assert (rig.convicts, rig.num_crashes) == ([killer], num_crashes)


def test_several_killers_at_once_are_all_convicted_and_make_no_crash_loop():
    rig = Rig()
    killers = [rig.add([token, POISON], 30) for token in range(3)]
    rig.run()
    assert (rig.convicts, rig.most_restarts) == (killers, 2)


def test_a_killer_whose_client_keeps_giving_up_and_retrying_makes_no_crash_loop():
    rig = Rig()
    for attempt in range(1, 2 * MAX_RESTARTS):
        killer = rig.add([1, POISON], 30)
        while rig.num_crashes < attempt:
            rig.tick()
        rig.scheduler.remove(killer)
    assert rig.most_restarts == 2


def test_shards_that_die_whenever_they_decode_are_a_crash_loop_and_convict_nobody():
    rig = Rig()
    rig.add(range(5), 99)
    for _ in range(20):
        rig.tick()
        rig.crash()
    assert (rig.convicts, rig.num_restarts) == ([], 20)


def test_a_lone_sequence_that_gets_on_between_crashes_is_never_blamed():
    rig = Rig()
    sequence = rig.add(range(5), 200)
    for _ in range(20):
        for _ in range(8):
            rig.tick()
        rig.crash()
    rig.run()
    assert rig.answer(sequence) == undisturbed(prompt=range(5), max_tokens=200)


def test_shards_that_die_of_anything_convict_nobody():
    rig = Rig()
    sequence = rig.add(range(5), 9)
    for _ in range(20):
        assert rig.send()
        rig.crash()
    assert not rig.scheduler.suspects.convicted
    assert sequence in rig.scheduler.waiting


@pytest.mark.parametrize("prompt_length", [3, 30])
def test_a_sequence_that_smaller_shards_cannot_hold_is_found_and_holds_up_no_other(prompt_length):
    rig = Rig(max_drafts=3)
    large, small = rig.add([1] * prompt_length, 50), rig.add([2], 9)
    rig.crash(max_pages=5)
    while rig.send() or rig.unanswered:
        rig.tick()
    assert rig.scheduler.find_stuck() is large
    rig.scheduler.remove(large)
    rig.run()
    assert rig.answer(small) == undisturbed(prompt=[2], max_tokens=9)


def test_a_request_that_needs_the_whole_cache_is_not_starved_by_short_ones():
    rig = Rig(max_pages=20, max_step_tokens=8)
    shorts = [rig.add([token] * 3, 6) for token in range(6)]
    long = rig.add([7] * 70, 10)
    for count in range(200):
        if len(rig.scheduler.waiting) < 4:
            shorts.append(rig.add([count % 7, count % 11], 6))
        rig.tick()
    assert long in rig.finishes
    assert sum(short in rig.finishes for short in shorts) > 50


def test_a_short_prompt_passes_a_huge_one_but_its_twin_waits_for_its_pages():
    rig = Rig(max_step_tokens=8)
    huge, twin, short = rig.add([1] * 200, 1), rig.add([1] * 200, 1, seed=1), rig.add([2] * 6, 3)
    while short not in rig.finishes:
        rig.tick()
    assert len(rig.steps) < 10
    rig.run()
    assert {huge, twin} < rig.finishes.keys()
    assert sum(sum(allowances(step)) for step in rig.steps) < 220


def test_texts_to_pool_go_whole_and_outlive_a_killer_among_them():
    rig = Rig(scheduler=PoolingScheduler(), page_bytes=0, max_pages=0, max_step_tokens=20, mixed_prompt_tokens=10)
    texts = [rig.add([length] * length, 1, token_types=[1] * length) for length in (4, 5, 3, 20, 2)]
    rig.run()
    assert list(map(allowances, rig.steps)) == [[4, 5], [3], [20], [2]]
    texts.append(rig.add([3], 1))
    killer = rig.add([POISON], 1)
    rig.run()
    assert rig.convicts == [killer]
    assert [rig.pooled[text] for text in texts] == [pooled(text.tokens, text.token_types) for text in texts]


def test_pages_are_taken_free_then_untouched_then_from_the_end_of_the_oldest_prefix():
    pool = PagePool(5)
    pages = [pool.take() for _ in range(3)]
    pool.publish(0, Content(b"first", b"", [1]))
    pool.publish(1, Content(b"second", b"first", [2]))
    pool.release(pages)
    assert [pool.take() for _ in range(4)] == [2, 3, 4, 1]
    assert pool.find([b"first", b"second"]) == [0]
