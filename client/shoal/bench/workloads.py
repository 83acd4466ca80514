"""The standard workloads, and their scores.

Every server gets the same requests. Prompts are natural text and generation stops where the model stops, since forcing
it past the end makes loops that flatter speculative decoding. A change here makes figures incomparable with past ones.
"""

import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shoal.bench.target import Reply, Target

SUBJECTS = [
    "tides",
    "sourdough bread",
    "the printing press",
    "vaccines",
    "chess openings",
    "volcanoes",
    "compound interest",
    "honey bees",
    "suspension bridges",
    "jazz",
    "the Silk Road",
    "solar panels",
    "sleep",
    "glaciers",
    "public libraries",
    "coral reefs",
    "the Roman calendar",
    "bicycles",
    "coffee roasting",
    "earthquakes",
    "maps",
    "antibiotics",
    "wind farms",
]
FORMS = (
    "Explain {} in detail to a curious student.",
    "Write a long story in which {} matter.",
    "Write a thorough magazine article about {}.",
    "List ten things to know about {}, with a paragraph on each.",
)
LONGEST_PASSAGE_WORDS = 2700


class Load:
    def __init__(self, target: Target, corpus: str, seed: int) -> None:
        self.chat = target.chat
        self.words = corpus.split()
        self.seed = seed

    def passage(self, rng: random.Random, words: int) -> str:
        """Running text behind a unique first line, so that no earlier prompt shares its prefix."""
        start = rng.randrange(len(self.words) - words)
        return f"Note {rng.randrange(10**9)}.\n" + " ".join(self.words[start : start + words])

    def ask(self, rng: random.Random, context_words: int, max_tokens: int, temperature: float) -> Reply:
        task = rng.choice(FORMS).format(rng.choice(SUBJECTS))
        if context_words:
            task = f"{self.passage(rng, context_words)}\n\nSet that note aside. {task}"
        return self.chat([user(task)], max_tokens, temperature)

    def single(self, rng: random.Random) -> list[Reply]:
        """One user, short prompts, greedy."""
        return [self.ask(rng, 0, 128, 0) for _ in range(4)]

    def conversation(self, rng: random.Random) -> list[Reply]:
        """Mixed prompt lengths, sampled."""
        return [self.ask(rng, rng.randint(20, 120), 128, 0.7) for _ in range(2)]

    def crowd(self, rng: random.Random) -> list[Reply]:
        """One short request from each of many users at once, sampled."""
        return [self.ask(rng, 0, 96, 0.7)]

    def long(self, rng: random.Random) -> list[Reply]:
        """A document of about 4,000 tokens and a short answer."""
        return [self.chat([user(self.passage(rng, LONGEST_PASSAGE_WORDS) + "\n\nSummarise this note.")], 32, 0)]

    def agent(self, rng: random.Random) -> list[Reply]:
        """Three turns behind a long system prompt that all users share."""
        messages = [{"role": "system", "content": self.passage(random.Random(self.seed), 700)}]
        replies = []
        for _ in range(3):
            messages.append(user(rng.choice(FORMS).format(rng.choice(SUBJECTS))))
            replies.append(self.chat(messages, 48, 0.7))
            messages.append({"role": "assistant", "content": replies[-1].text})
        return replies

    def edit(self, rng: random.Random) -> list[Reply]:
        """Output that mostly repeats the prompt, as in code editing and retrieval."""
        order = "Repeat the following text word for word, fixing any spelling mistakes.\n\n"
        return [self.chat([user(order + self.passage(rng, 120))], 128, 0) for _ in range(3)]


WORKLOADS: dict[str, tuple[int, Callable[[Load, random.Random], list[Reply]]]] = {
    "single": (1, Load.single),
    "chat": (16, Load.conversation),
    "crowd": (64, Load.crowd),
    "long": (1, Load.long),
    "agent": (8, Load.agent),
    "edit": (1, Load.edit),
}


def default_corpus() -> str:
    """Python's own manual."""
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def user(content: str) -> dict[str, str]:
    return {"role": "user", "content": content}


def measure(load: Load, name: str) -> dict[str, Any]:
    users, script = WORKLOADS[name]
    start = time.perf_counter()
    with ThreadPoolExecutor(users) as pool:
        per_user = pool.map(lambda i: script(load, random.Random(f"{load.seed}/{name}/{i}")), range(users))
        replies = [reply for replies in per_user for reply in replies]
    seconds = time.perf_counter() - start
    gaps = sorted(gap for reply in replies for gap in reply.gaps_s) or [0.0]
    prompt_tokens = sum(reply.prompt_tokens for reply in replies)
    output_tokens = sum(reply.output_tokens for reply in replies)
    return {
        "workload": name,
        "score": round((prompt_tokens if name == "long" else output_tokens) / seconds, 1),
        "unit": "prompt tokens/s" if name == "long" else "output tokens/s",
        "first_token_p50_ms": round(1000 * statistics.median(reply.first_token_s for reply in replies)),
        "gap_p99_ms": round(1000 * gaps[int(0.99 * (len(gaps) - 1))]),
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "seconds": round(seconds, 1),
    }
