"""The progress bar."""

import sys

from tqdm import tqdm

_LONG_WORK_S = 2


def progress_bar(
    total: int, unit: str, *, is_wanted: bool = True, initial: int = 0, delay_s: float = _LONG_WORK_S
) -> tqdm:
    """It shows on stderr, and only where a person is watching: in a terminal or a notebook."""
    is_watched = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    # Answers end in bursts, so only the mean over the whole run tells the time that is left.
    return tqdm(
        total=total, initial=initial, unit=unit, delay=delay_s, smoothing=0, disable=not (is_wanted and is_watched)
    )
