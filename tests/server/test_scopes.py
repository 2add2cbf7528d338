"""Two API keys on one real engine. Ann's texts are replaced by others of the same length, and Bob sees no change."""

import json
from contextlib import contextmanager
from functools import partial

import httpx2
import pytest

from forerun import LLM
from forerun.drafters import trimmed
from forerun.drafters.recent import RecentDrafter
from forerun.ops import create_ops
from forerun.server import limits
from tests.families.conftest import cases as cases
from tests.scripted import fixed, llm_with
from tests.server.process import PATIENCE
from tests.server.scripted import scripted_server, serving
from tests.tiny import VOCAB_SIZE, write_tiny_model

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


def test_guesses_from_the_table_of_recent_tokens(tiny_target):
    """The prompts are shorter than a page, so only the table links the requests."""
    policy = fixed(RecentDrafter(create_ops(device="cpu"), VOCAB_SIZE, width=1), (1, 1))
    with two_keys(llm_with(policy, tiny_target, device="cpu")) as server:
        assert_only_the_same_scope_notices(server, [{"prompt": SECRET[:4]}, {"prompt": OTHER[:4]}])


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("wordy"), vocab_size=30_000)


def in_language(first):
    """A request whose answer has only rare tokens, which a trimmed layer lacks until it has learnt them."""
    return {"prompt": [5, 6], "logit_bias": dict.fromkeys(range(first, first + 200), 100)}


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
