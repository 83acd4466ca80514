"""Retries a download that failed because the Hub is rate limiting, overloaded or dropping connections."""

import logging
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 6
# The Hub's rate limit window is 300 s. A response that requests a longer delay is not retried.
MAX_DELAY_S = 330
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}


class StaleSnapshotError(Exception):
    """snapshot_download suppressed a failed request, and returned an outdated or incomplete cached snapshot."""


def call_with_retries[T](download: Callable[[], T]) -> T:
    """`download` must be idempotent. The delay is the one that the Hub requests, or else 1 s, doubled each time."""
    for attempt in range(1, MAX_ATTEMPTS):
        try:
            return download()
        except Exception as error:
            cause = find_transient_cause(error)
            delay_s = max(_get_requested_delay_s(cause), 2 ** (attempt - 1))
            if cause is None or delay_s > MAX_DELAY_S:
                raise
            log.warning("The request to the Hub failed (%s). Retrying in %d s.", describe_failure(cause), delay_s)
            time.sleep(delay_s)
    return download()


def find_transient_cause(error: BaseException) -> BaseException | None:
    """A refused connection or an unknown host name is not transient: an offline machine should fail at once."""
    from huggingface_hub.utils import httpx

    interruptions = httpx.ReadError, httpx.ReadTimeout, httpx.RemoteProtocolError, StaleSnapshotError
    for cause in iterate_causes(error):
        status = getattr(_get_response(cause), "status_code", None)
        if isinstance(cause, interruptions) or status in _TRANSIENT_STATUSES:
            return cause
    return None


def describe_failure(error: BaseException) -> str:
    if (response := _get_response(error)) is None:
        return f"{type(error).__name__}: {error}"
    delay_s = _get_requested_delay_s(error)
    return f"HTTP {response.status_code}" + (f", retry after {delay_s:.0f} s" if delay_s else "")


def iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _get_response(error: BaseException | None) -> Any:
    return getattr(error, "response", None)


def _get_requested_delay_s(error: BaseException | None) -> float:
    """From the RateLimit or Retry-After header. 0 if the response has neither."""
    from huggingface_hub.utils import parse_ratelimit_headers

    if (response := _get_response(error)) is None:
        return 0
    if (rate_limit := parse_ratelimit_headers(response.headers)) and rate_limit.remaining == 0:
        return rate_limit.reset_in_seconds
    if (retry_after := response.headers.get("Retry-After", "0")).isdecimal():
        return int(retry_after)
    try:
        return max(0, (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds())
    except (ValueError, TypeError):
        return 0
