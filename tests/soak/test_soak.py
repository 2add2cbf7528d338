"""Keeps a real server of SmolLM2-135M busy for minutes. It runs only when it is asked for, best on a quiet machine:

    pytest -m soak -s tests/soak

It fails on a wrong status, a hang, a seeded text that varies, a page not freed, growing memory, a stream that a large
request held up, or a costly refusal.
"""

import pytest

from tests.soak import large_requests, mixed_requests

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = [pytest.mark.soak, pytest.mark.weights]


def broken(claims):
    return [claim for claim, holds in claims.items() if not holds]


def test_mixed_requests_get_their_texts_and_leave_nothing_behind():
    assert broken(mixed_requests.run(MODEL, ["--speculative-model", MODEL])) == []


def test_a_large_request_holds_up_no_stream_and_is_cheap_to_refuse():
    assert broken(large_requests.run(MODEL, [])) == []
