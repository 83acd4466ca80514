"""Finds stop strings in a text that arrives in pieces."""


class StopMatcher:
    """The first stop string to be completed wins, so the result does not depend on how the text is split."""

    def __init__(self, stops: list[str], keep_stop_text: bool) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._keep_stop_text = keep_stop_text
        self._first_letters = {stop[0] for stop in stops}
        # The longest end of the text that could still grow into a stop string.
        self._tail = ""

    def feed(self, piece: str) -> str:
        """The text that is now safe to send."""
        window = self._tail + piece
        matches = [(start + len(stop), start) for stop in self._stops if (start := window.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            text = window[len(self._tail) : end] if self._keep_stop_text else window[:start]
            self.matched, self._tail = window[start:end], ""
            return text
        start = next((start for start in range(len(window)) if self._could_grow(window, start)), len(window))
        self._tail = window[start:]
        return piece if self._keep_stop_text else window[:start]

    def flush(self) -> str:
        """The text held back for a match that never came."""
        held, self._tail = self._tail, ""
        return "" if self._keep_stop_text else held

    def _could_grow(self, window: str, start: int) -> bool:
        return window[start] in self._first_letters and any(stop.startswith(window[start:]) for stop in self._stops)
