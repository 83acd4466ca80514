"""StopMatcher against a brute-force search of the whole text."""

from itertools import pairwise

from fuzzing import run_fuzzer

from shoal_router.text.stops import StopMatcher


def find_first_stop(text, stops, keep_stop_text):
    for end in range(len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(matches, key=len)
            return text[: end if keep_stop_text else end - len(stop)], stop
    return text, None


def check_stop_strings(rng):
    alphabet = rng.choice(["ab", "ab\n", "a.*\\[", "é🐟\0\ufffd "])
    stops = ["".join(rng.choices(alphabet, k=rng.randint(1, rng.choice([3, 12])))) for _ in range(rng.randint(1, 5))]
    fragments = [*alphabet, *(stop[: rng.randint(1, len(stop))] for stop in stops)]
    text, keep_stop_text = "".join(rng.choices(fragments, k=rng.randrange(30))), rng.random() < 0.5
    offsets = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(len(text) + 1)))

    matcher, streamed_text = StopMatcher(stops, keep_stop_text), ""
    for start, end in pairwise([0, *offsets, len(text)]):
        streamed_text += matcher.feed(text[start:end])
        if matcher.matched:
            break
        assert end - len(streamed_text) < max(map(len, stops))
    assert (streamed_text + matcher.flush(), matcher.matched) == find_first_stop(text, stops, keep_stop_text)


def test_any_chunking_finds_the_first_stop_string():
    run_fuzzer(check_stop_strings, 1000)
