"""Two API keys on one real engine. Ann's texts are replaced by others of the same length, and Bob sees no change."""

import json
from contextlib import contextmanager
from functools import partial

import httpx2
import pytest

from forerun import LLM
from forerun.drafters import trimmed
from forerun.server import limits
from tests.families.conftest import cases as cases
from tests.server.process import PATIENCE
from tests.server.scripted import scripted_server, serving
from tests.tiny import write_tiny_model

ANN, BOB = "ann", "bob"
SECRET, OTHER = list(range(20, 120)), list(range(120, 220))


def call(server, key, method, path, body=None):
    url, headers = f"http://127.0.0.1:{server.port}{path}", {"x-api-key": key}
    response = httpx2.request(method, url, json=body, headers=headers, trust_env=False, timeout=PATIENCE)
    return response.status_code, response.json()


def complete(server, key, prompt, **fields):
    """All that the client sees, but the id and the time. The usage counts cached tokens and guesses."""
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 24, "ignore_eos": True} | fields
    status, answer = call(server, key, "POST", "/v1/completions", body)
    assert status == 200, answer
    return answer["choices"], answer["usage"]


@contextmanager
def two_keys(llm):
    with serving(llm.engine, api_keys=(ANN, BOB)) as server:
        yield server


def assert_only_the_same_scope_notices(server, texts):
    """`texts` are two requests of one length. The probe repeats the first, after either has been sent."""

    def seen(sender, prober, text):
        server.engine.reset_prefix_cache()
        complete(server, **sender, **text)
        return complete(server, **prober, **texts[0])

    ann, salted = {"key": ANN}, {"key": ANN, "cache_salt": "a"}
    for sender, prober, shared in [
        (ann, ann, True),
        (salted, salted, True),
        (ann, {"key": BOB}, False),
        (salted, {"key": BOB, "cache_salt": "a"}, False),
        (salted, ann, False),
        (salted, salted | {"cache_salt": "b"}, False),
    ]:
        assert (seen(sender, prober, texts[0]) != seen(sender, prober, texts[1])) == shared, (sender, prober)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_cached_tokens_and_saved_states(cases, family):
    with two_keys(LLM(cases(family).folder, speculative_model=None)) as server:
        assert_only_the_same_scope_notices(server, [{"prompt": SECRET}, {"prompt": OTHER}])


ROUTES = {
    "/v1/completions": {"prompt": SECRET[:4], "max_tokens": 12},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 12},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 12},
    "/v1/messages": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 12},
}


@contextmanager
def answer_sharing(model, **settings):
    """Yields a function that tells whether one request changes how many guesses the next one accepts."""
    llm = LLM(model, speculative_config={"model": "[ngram]", "shape": [1, 1, 1]})
    with serving(llm.engine, **settings) as server:

        def accepted(path, key=ANN, **fields):
            server.key = key
            before = server.metric("vllm:spec_decode_num_accepted_tokens_total")
            status, answer = server.call(path, ROUTES[path] | {"temperature": 0, "ignore_eos": True} | fields)
            assert status == 200, answer
            return server.metric("vllm:spec_decode_num_accepted_tokens_total") - before

        def shared(first, second, path="/v1/completions"):
            llm.reset_prefix_cache()
            alone = accepted(path, **second)
            llm.reset_prefix_cache()
            accepted(path, **first)
            return accepted(path, **second) != alone

        yield shared


def test_earlier_answers_are_shared_only_by_requests_that_name_the_same_user(tiny_target):
    eve, cached, salted = {"user": "eve"}, {"prompt_cache_key": "k"}, {"cache_salt": "s"}
    eves_messages = {"metadata": {"user_id": "eve"}}
    with answer_sharing(tiny_target, api_keys=(ANN, BOB)) as shared:
        for path in ROUTES:
            assert [shared(each, each, path) for each in ({}, eve, cached, salted)] == [False, True, True, True], path
        for first, second in [
            (eve, {}),
            ({}, eve),
            (eve, {"user": "max"}),
            (eve, eve | {"key": BOB}),
            (eve, eve | salted),
            (eve, {"prompt_cache_key": "eve"}),
            ({"user": ""}, {"user": ""}),
            (eve | cached, {"user": "max"} | cached),
            (eve | salted, {"user": "max"} | salted),
            (cached | {"safety_identifier": "eve"}, cached | {"safety_identifier": "max"}),
            (eve | {"speculate": False}, eve),
        ]:
            assert not shared(first, second), (first, second)
        others = eves_messages, {"metadata": {"user_id": "max"}}, {"metadata": {}}, eves_messages | {"key": BOB}
        assert [shared(eves_messages, each, "/v1/messages") for each in others] == [True, False, False, False]


@pytest.mark.parametrize("keys", [(), (ANN, BOB)])
def test_the_operator_can_say_that_a_key_is_one_user(tiny_target, keys):
    with answer_sharing(tiny_target, api_keys=keys, one_user_per_key=True) as shared:
        assert shared({}, {}) and shared({"prompt_cache_key": "a"}, {"prompt_cache_key": "b"})
        assert not shared({"cache_salt": "s"}, {}) and not shared({"speculate": False}, {})
        assert shared({}, {"key": BOB}) == (not keys)


def test_a_user_does_not_divide_the_prefix_cache(tiny_target):
    with two_keys(LLM(tiny_target, speculative_model=None)) as server:
        complete(server, ANN, SECRET, user="eve")
        assert complete(server, ANN, SECRET)[1]["prompt_tokens_details"]["cached_tokens"] > 0


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("wordy"), vocab_size=30_000)


def in_language(first):
    """A request whose answer has only rare tokens, which a trimmed layer lacks until it has learnt them."""
    return {"prompt": [5, 6], "user": "one", "logit_bias": dict.fromkeys(range(first, first + 200), 100)}


def test_guesses_from_a_drafters_trimmed_vocabulary(wordy, monkeypatch):
    monkeypatch.setattr(trimmed, "_FIRST_COUNT", 16)
    monkeypatch.setattr(trimmed, "_LEAST_SAVED_BYTES", 0)
    drafting = {"model": str(wordy), "shape": [1, 1], "quantization": "none"}
    with two_keys(LLM(wordy, speculative_config=drafting, device="cpu")) as server:
        assert_only_the_same_scope_notices(server, [in_language(20_000), in_language(25_000)])


def test_a_key_neither_reads_nor_deletes_nor_evicts_the_responses_of_another(tiny_target, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STORED_BYTES", 40_000)
    monkeypatch.setattr(limits, "LEAST_STORED_SHARE", 0)
    with scripted_server(tiny_target, api_keys=(ANN, BOB)) as server:
        server.worker.text = "Yes."
        ann, bob = partial(call, server, ANN), partial(call, server, BOB)

        def bobs_view_of(response, item):
            answers = [
                bob("GET", f"/v1/responses/{response}"),
                bob("POST", "/v1/responses", {"input": "a", "previous_response_id": response}),
                bob("POST", "/v1/responses", {"input": [{"type": "item_reference", "id": item}]}),
                bob("DELETE", f"/v1/responses/{response}"),
            ]
            return json.loads(json.dumps(answers).replace(response, "ID").replace(item, "ITEM"))

        _, stored = ann("POST", "/v1/responses", {"input": "My secret."})
        view = bobs_view_of(stored["id"], stored["output"][0]["id"])
        assert view == bobs_view_of("resp_0", "msg_0_0") and [status for status, _ in view] == [404, 400, 400, 404]

        bobs = [bob("POST", "/v1/responses", {"input": "a" * 8000})[1]["id"] for _ in range(6)]
        assert [bob("GET", f"/v1/responses/{each}")[0] for each in (bobs[0], bobs[-1])] == [404, 200]
        assert ann("GET", f"/v1/responses/{stored['id']}") == (200, stored)
