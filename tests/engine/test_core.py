"""The synchronous core, and the promise that a request always ends."""

import itertools
import threading

import pytest

from forerun import SamplingParams
from forerun.config import EngineConfig
from forerun.engine import EngineCore, Request
from forerun.engine.sample import Sample
from forerun.step import Admission
from tests.simulated import SimulatedExecutor, plain_text


class Client:
    def __init__(self, tokenizer, **executor):
        self.executor = SimulatedExecutor(**executor)
        self.core = EngineCore(EngineConfig(model="simulated"), self.executor, tokenizer)
        self._ids = itertools.count()

    def add(self, prompt, new_tokens, stop_tokens=(), hear=lambda update: None, **params):
        params, updates, length = SamplingParams(**params), [], len(prompt)
        admissions = [
            Admission(next(self._ids), prompt, length, length + new_tokens, params, 0, index, frozenset(stop_tokens))
            for index in range(params.n)
        ]
        request = Request(admissions, lambda update: (updates.append(update), hear(update)), self.core.abort)
        self.core.add(request)
        return request, updates

    def finish(self):
        while self.core.has_work:
            self.core.step()
        assert not self.executor.known and self.core.stats().pages_used == self.core.stats().waiting == 0


def endings(updates):
    return [(update.index, update.finish_reason) for update in updates if update.finish_reason]


def tokens(updates):
    return [token for update in updates for token in update.token_ids]


@pytest.mark.parametrize("depth", [0, 5])
def test_steps_on_the_callers_thread_write_the_plain_text_and_end_each_request_once(tokenizer, depth):
    client, threads = Client(tokenizer, depth=depth), set()
    full, full_updates = client.add([5, 6], 20, hear=lambda update: threads.add(threading.current_thread()))
    text = plain_text(full.admissions[0])
    _, stopped_updates = client.add([5, 6], 20, stop_tokens=[text[7]])
    _, scored_updates = client.add([5, 6, 7], 0, prompt_logprobs=0)
    client.finish()
    assert (tokens(full_updates), endings(full_updates)) == (text, [(0, "length")])
    assert (tokens(stopped_updates), endings(stopped_updates)) == (text[: text.index(text[7]) + 1], [(0, "stop")])
    assert (tokens(scored_updates), endings(scored_updates)) == ([], [(0, "length")])
    assert threads == {threading.current_thread()}


def test_a_callback_may_abort_its_request_and_add_another(tokenizer):
    client, later = Client(tokenizer), []

    def replace(update):
        if update.finish_reason is None:
            client.core.abort(request)
            later.append(client.add([7], 3)[1])

    request, updates = client.add([5], 50, hear=replace, n=2)
    client.finish()
    assert endings(updates) == [(0, "abort"), (1, "abort")] and updates[-1].finish_reason
    assert [endings(each) for each in later] == [[(0, "length")]]


def test_a_request_that_cannot_be_queued_ends_with_an_error_and_harms_no_other(tokenizer):
    client = Client(tokenizer, pages=2)
    (_, refused), (_, sound) = client.add([5], 100, n=2), client.add([5], 3)
    client.finish()
    assert endings(refused) == [(0, "error"), (1, "error")] and "do not fit" in refused[0].error
    assert endings(sound) == [(0, "length")]


def test_samples_that_await_the_prompts_scores_end_if_those_cannot_be_read(tokenizer, monkeypatch):
    monkeypatch.setattr(Sample, "read", lambda *_: 1 / 0)
    client = Client(tokenizer)
    _, updates = client.add([5, 6, 7], 4, n=3, prompt_logprobs=0)
    client.finish()
    assert endings(updates) == [(0, "error"), (1, "error"), (2, "error")]


def test_ctrl_c_in_a_callback_leaves_the_step_and_closing_ends_the_rest(tokenizer):
    def interrupt(update):
        if update.finish_reason is None:
            raise KeyboardInterrupt

    client = Client(tokenizer)
    (_, first), (_, second) = client.add([5], 9, hear=interrupt), client.add([6], 1)
    with pytest.raises(KeyboardInterrupt):
        client.core.step()
    client.core.close("Interrupted.")
    assert endings(first) == endings(second) == [(0, "error")] and client.executor.closed
