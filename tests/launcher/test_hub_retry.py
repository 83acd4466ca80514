import time
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx

from shoal_launcher.hub_retry import MAX_ATTEMPTS, call_with_retries


@pytest.fixture
def delays(monkeypatch):
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)
    return delays


def build_http_error(status, headers=None):
    response = httpx.Response(status, headers=headers, request=httpx.Request("GET", "http://127.0.0.1"))
    return HfHubHTTPError("failed", response=response)


def download_after(*errors):
    remaining = list(errors)

    def download():
        if remaining:
            raise remaining.pop(0)
        return "snapshot"

    return call_with_retries(download)


@pytest.mark.parametrize(
    ("error", "expected_delay_s"),
    [
        (build_http_error(429, {"Retry-After": "7"}), 7),
        (build_http_error(429, {"RateLimit": '"api";r=0;t=55'}), 55),
        (build_http_error(503, {"Retry-After": "soon"}), 1),
        (build_http_error(502), 1),
        (httpx.ReadTimeout("timed out"), 1),
        (httpx.RemoteProtocolError("disconnected"), 1),
    ],
)
def test_a_transient_failure_is_retried_after_the_requested_delay(delays, error, expected_delay_s):
    assert download_after(error) == "snapshot"
    assert delays == [expected_delay_s]


def test_retry_after_may_be_a_date(delays):
    date = format_datetime(datetime.now(UTC) + timedelta(seconds=200), usegmt=True)
    download_after(build_http_error(503, {"Retry-After": date}))
    assert 100 < delays[0] <= 200


def test_retries_back_off_and_end(delays):
    with pytest.raises(HfHubHTTPError):
        download_after(*[build_http_error(503)] * MAX_ATTEMPTS)
    assert delays == [1, 2, 4, 8, 16]


@pytest.mark.parametrize(
    "error", [build_http_error(403), build_http_error(429, {"Retry-After": "3600"}), httpx.ConnectError("refused")]
)
def test_a_permanent_failure_is_not_retried(delays, error):
    with pytest.raises(type(error)):
        download_after(error)
    assert delays == []
