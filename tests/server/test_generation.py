"""Requests that do not end well. The worker is scripted, so each fault comes exactly where the test puts it."""

import http.client
import json
import socket
import threading
from contextlib import ExitStack, closing

import openai
import pytest

from forerun.server import limits
from tests.server.process import PATIENCE, wait_until
from tests.server.scripted import scripted_server

COMPLETE = "/v1/completions"
LONG = {"prompt": "a", "max_tokens": 30_000}


def open_samples(server):
    stats = server.engine.stats()
    return stats.running + stats.waiting


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_work_within_a_step(scripted, stream):
    scripted.worker.hold()
    with closing(scripted.send(COMPLETE, LONG | {"stream": stream, "n": 2})):
        wait_until(lambda: scripted.engine.stats().running == 2)
    wait_until(lambda: scripted.metric("vllm:request_success_total", finished_reason="abort") == 2)
    scripted.worker.release()
    wait_until(lambda: open_samples(scripted) == 0)
    assert (scripted.engine.stats().steps, scripted.engine.stats().pages_used) == (1, 0)


def test_a_full_queue_gets_429_until_there_is_room(tiny_target):
    with scripted_server(tiny_target, max_queued_requests=1) as server:
        server.worker.hold()
        with closing(server.send(COMPLETE, {"prompt": "a", "n": 3})) as first:
            wait_until(lambda: open_samples(server) == 3)
            with pytest.raises(openai.RateLimitError, match="queue is full") as refusal:
                server.client.completions.create(model="tiny", prompt="a")
            assert refusal.value.response.headers["retry-after"] == "1"
            server.worker.release()
            assert len(json.load(first.getresponse())["choices"]) == 3
        assert server.call(COMPLETE, {"prompt": "a"})[0] == 200


def test_requests_for_the_tokenizer_take_places_in_the_queue(tiny_target, monkeypatch):
    entered, go_on = threading.Semaphore(0), threading.Event()
    others = [("/tokenize", {"prompt": "a"}), ("/detokenize", {"tokens": [5]}), (COMPLETE, {"prompt": "a"})]

    def slow_render(*arguments, **options):
        entered.release()
        go_on.wait(PATIENCE)
        return "a"

    with scripted_server(tiny_target, max_queued_requests=0) as server, ExitStack() as stack:
        stack.callback(go_on.set)
        monkeypatch.setattr(server.engine.tokenizer, "render_chat", slow_render)
        slow = []
        for _ in range(server.engine.config.max_num_seqs):
            body = {"messages": [{"role": "user", "content": "a"}]}
            slow.append(stack.enter_context(closing(server.send("/tokenize", body))))
            assert entered.acquire(timeout=PATIENCE)
        assert [server.call(*request)[0] for request in others] == [429] * 3
        go_on.set()
        assert {each.getresponse().status for each in slow} == {200}
        assert [server.call(*request)[0] for request in others] == [200] * 3


def test_a_slow_tokenizer_does_not_hold_up_other_requests(scripted, monkeypatch):
    entered, go_on = threading.Event(), threading.Event()
    render = scripted.engine.tokenizer.render_chat

    def slow_render(*arguments, **options):
        entered.set()
        go_on.wait(PATIENCE)
        return render(*arguments, **options)

    monkeypatch.setattr(scripted.engine.tokenizer, "render_chat", slow_render)
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    with closing(scripted.send("/v1/chat/completions", body)) as slow:
        entered.wait(PATIENCE)
        assert scripted.call(COMPLETE, {"prompt": "a"})[0] == 200
        assert len(scripted.worker.admitted) == 1
        go_on.set()
        assert slow.getresponse().status == 200


def test_when_the_engine_dies_open_requests_get_an_error_and_health_fails(scripted):
    scripted.worker.hold()
    stream = scripted.client.completions.create(model="tiny", stream=True, **LONG)
    with closing(scripted.send(COMPLETE, LONG)) as whole:
        wait_until(lambda: open_samples(scripted) == 2)
        scripted.worker.crash = RuntimeError("the kernels broke")
        scripted.worker.release()
        with pytest.raises(openai.APIError, match="the kernels broke"):
            list(stream)
        assert whole.getresponse().status == 503
    assert scripted.call("/health")[0] == scripted.call(COMPLETE, {"prompt": "a"})[0] == 503


def test_one_failed_request_gets_its_cause_and_the_server_goes_on(scripted):
    scripted.worker.error = "The logits are NaN."
    status, answer = scripted.call(COMPLETE, {"prompt": "a"})
    assert (status, answer["error"]["message"]) == (500, "The logits are NaN.")
    scripted.worker.error = None
    assert scripted.call("/health")[0] == scripted.call(COMPLETE, {"prompt": "a"})[0] == 200


def unread_stream(server):
    """A stream whose client reads nothing, over buffers that are soon full."""
    server.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    return closing(server.send(COMPLETE, LONG | {"stream": True}))


def test_a_reader_that_falls_far_behind_is_dropped_and_told_why(scripted, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNSENT_TOKENS", 2000)
    monkeypatch.setattr(limits, "MAX_STALL_SECONDS", PATIENCE)
    with unread_stream(scripted) as slow:
        wait_until(lambda: scripted.worker.admitted and open_samples(scripted) == 0)
        *_, error, done, _ = slow.getresponse().read().decode().split("\n\n")
    assert "slow_reader" in error and done == "data: [DONE]"
    assert scripted.engine.stats().steps < LONG["max_tokens"]


def test_a_reader_that_takes_nothing_loses_its_connection(scripted, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNSENT_TOKENS", LONG["max_tokens"])
    monkeypatch.setattr(limits, "MAX_STALL_SECONDS", 0.05)
    with unread_stream(scripted) as stalled:
        wait_until(lambda: scripted.worker.admitted and open_samples(scripted) == 0)
        with pytest.raises(http.client.IncompleteRead):
            stalled.getresponse().read()
