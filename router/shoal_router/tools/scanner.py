"""Reads a text that arrives in pieces as if it were whole. A method yields when it needs more."""

from collections.abc import Callable, Generator
from typing import TypeVar

from regex import Match, Pattern

_Result = TypeVar("_Result")
Waiting = Generator[None, None, _Result]
Sink = Callable[[str], object]


class Scanner:
    """It holds only what could still become a match. With patterns of bounded length, it takes linear time."""

    def __init__(self) -> None:
        self.unread = ""

    def peek(self, pattern: Pattern[str]) -> Waiting[Match[str] | None]:
        """The pattern, if it comes next."""
        while (match := pattern.match(self.unread, partial=True)) and match.end() == len(self.unread):
            yield
        return match

    def take(self, pattern: Pattern[str]) -> Waiting[Match[str] | None]:
        if match := (yield from self.peek(pattern)):
            self.unread = self.unread[match.end() :]
        return match

    def until(self, pattern: Pattern[str], sink: Sink) -> Waiting[Match[str]]:
        """Passes on what comes before the pattern, as soon as it is sure, and takes the pattern."""
        while True:
            match = pattern.search(self.unread, partial=True)
            start = match.start() if match else len(self.unread)
            sink(self.unread[:start])
            if match and not match.partial:
                self.unread = self.unread[match.end() :]
                return match
            self.unread = self.unread[start:]
            yield

    def rest(self, sink: Sink) -> Waiting[None]:
        while True:
            sink(self.unread)
            self.unread = ""
            yield
