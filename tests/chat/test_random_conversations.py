"""Random conversations, through a template with the rules of each family and through every front.

With FORERUN_TEST_TEMPLATES set to llama.cpp's folder `models/templates`, the published templates are used.
"""

import json
import os

import pytest

from forerun import LLM, SamplingParams
from forerun.chat.request import ChatRequest
from forerun.chat.template import ChatTemplate
from forerun.chat.turn import next_turn
from forerun.engine import Engine
from tests.chat.conversations import EFFORTS, draw
from tests.chat.families import EVERY_FAMILY
from tests.chat.test_fronts import write_rows
from tests.cli.conftest import forerun as forerun
from tests.server.scripted import serving
from tests.tiny import write_tiny_model

SEEDS = range(70)
SETTINGS = {"seed": 5, "temperature": 1.0}
TOKENS = 4


@pytest.fixture(scope="module", params=EVERY_FAMILY)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def template(name, tmp_path_factory):
    return ChatTemplate(EVERY_FAMILY[name].tokenizer(tmp_path_factory.mktemp("tokenizer")))


def prompt_of(template, drawn, messages, **options):
    request = ChatRequest.read(messages, SamplingParams(), tools=drawn.tools, reasoning_effort=drawn.effort, **options)
    return next_turn(template, request).prompt.text


def test_none_is_refused_no_text_is_lost_and_results_follow_their_calls(template):
    for seed in SEEDS:
        drawn = draw(seed)
        prompt = prompt_of(template, drawn, drawn.messages, continue_final_message=drawn.prefill is not None)
        assert [word for word in drawn.words if word not in prompt] == [], seed
        assert sorted(drawn.results, key=prompt.index) == drawn.results, seed


def test_each_prompt_is_a_prefix_of_the_next_wherever_the_template_allows(template, name):
    if "FORERUN_TEST_TEMPLATES" in os.environ and name in ("nemo", "mistral", "qwen3.5"):
        pytest.skip("At a user's turn these templates move the tools there, or drop earlier turns' empty thoughts.")
    compared = 0
    for seed in SEEDS:
        drawn = draw(seed, thoughts=False)
        ends = [place for place, message in enumerate(drawn.messages) if place and message["role"] == "assistant"]
        if len(ends) < 2:
            continue
        earlier, later = (drawn.messages[:end] for end in ends[-2:])
        # The template drops thoughts, which hold the text before a call, or it demands a user's turn.
        if name in ("gemma4", "gpt-oss") and any(each["content"] and "tool_calls" in each for each in earlier):
            continue
        if name in ("qwen3.5", "qwen3.8") and all(each["role"] != "user" for each in earlier):
            continue
        first = prompt_of(template, drawn, earlier)
        end_of_turns = max(first.rfind(word) for word in drawn.words)
        assert prompt_of(template, drawn, later).startswith(first[:end_of_turns]), seed
        compared += 1
    assert compared > 20


def chat_body(drawn):
    body = {"messages": drawn.messages, "tools": drawn.tools, "reasoning_effort": drawn.effort}
    return body | ({} if drawn.prefill is None else {"continue_final_message": True})


def responses_body(drawn):
    items = []
    for message in drawn.messages:
        if thoughts := message.get("reasoning_content"):
            items.append({"type": "reasoning", "content": [{"type": "reasoning_text", "text": thoughts}]})
        if message["role"] == "tool":
            result = {"call_id": message["tool_call_id"], "output": message["content"]}
            items.append({"type": "function_call_output", **result})
        elif message["content"]:
            items.append({"role": message["role"], "content": message["content"]})
        for each in message.get("tool_calls", ()):
            items.append({"type": "function_call", "call_id": each["id"], **each["function"]})
    return {
        "input": items,
        "tools": [{"type": "function", **each["function"]} for each in drawn.tools],
        "reasoning": {"effort": drawn.effort},
        "continue_final_message": drawn.prefill is not None,
        "max_output_tokens": TOKENS,
    }


def messages_body(drawn):
    turns = []
    for message in drawn.messages:
        role, text = message["role"], message["content"]
        blocks = [{"type": "text", "text": text}] if text else []
        if role == "tool":
            role, blocks = "user", [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": text}]
        if thoughts := message.get("reasoning_content"):
            blocks.insert(0, {"type": "thinking", "thinking": thoughts, "signature": ""})
        for each in message.get("tool_calls", ()):
            name, arguments = each["function"]["name"], json.loads(each["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": each["id"], "name": name, "input": arguments})
        if turns and role == "user" and turns[-1]["content"][-1]["type"] == "tool_result":
            turns[-1]["content"] += blocks
        else:
            turns.append({"role": role, "content": blocks})
    system = {"system": turns.pop(0)["content"]} if turns[0]["role"] == "system" and turns[1:] else {}
    tools = [dict(each["function"]) for each in drawn.tools]
    for each in tools:
        each["input_schema"] = each.pop("parameters")
    return system | {"messages": turns, "tools": tools, "output_config": {"effort": drawn.effort}, "max_tokens": TOKENS}


@pytest.fixture
def runs(monkeypatch):
    """The prompt and the answer of each request that an engine has got, as tokens."""
    runs, prepare = [], Engine.prepare

    def recording(engine, tokens, params, on_update, *others, **options):
        runs.append((list(tokens), written := []))

        def record(update):
            written.extend(update.token_ids)
            on_update(update)

        return prepare(engine, tokens, params, record, *others, **options)

    monkeypatch.setattr(Engine, "prepare", recording)
    return runs


def test_the_python_api_the_three_protocols_and_batch_jobs_give_the_same_tokens(name, tmp_path, runs, forerun):
    family = EVERY_FAMILY[name]
    model = write_tiny_model(tmp_path / "model", vocab_size=336, max_position_embeddings=16384)
    family.add_tags(model)
    first_seed = len(EFFORTS) * list(EVERY_FAMILY).index(name)
    conversations = [draw(first_seed + place) for place in range(len(EFFORTS))]
    limited = SETTINGS | {"max_tokens": TOKENS}

    def taken():
        found, runs[:] = sorted(runs), []
        return found

    llm = LLM(model, chat_template=family.source, speculative_model=None)
    with serving(llm.engine) as server:
        for drawn in conversations:
            llm.chat(sampling_params=SamplingParams(**limited), use_tqdm=False, **chat_body(drawn))
        expected = taken()
        assert len(expected) == len(conversations) and all(written for _, written in expected)
        bodies = {
            "/v1/chat/completions": lambda drawn: chat_body(drawn) | limited,
            "/v1/responses": responses_body,
            "/v1/messages": messages_body,
        }
        for path, body in bodies.items():
            for drawn in conversations:
                status, answer = server.call(path, {"model": "tiny"} | body(drawn) | SETTINGS)
                assert status == 200, answer
            assert taken() == expected, path

    # A plain row has no field for a prefill, and a line of OpenAI's Batch format has.
    rows = [chat_body(drawn) | limited for drawn in conversations if drawn.prefill is None]
    lines = [
        {"custom_id": str(place), "method": "POST", "url": "/v1/chat/completions", "body": chat_body(drawn) | limited}
        for place, drawn in enumerate(conversations)
    ]
    for kind, given in ("rows", rows), ("lines", lines):
        files = ["--input", write_rows(tmp_path / f"{kind}.jsonl", *given), "--output", tmp_path / f"{kind}.out.jsonl"]
        ended = forerun("generate", model, "--chat-template", family.source, "--speculative-model", "none", *files)
        found = taken()
        assert ended.status == 0 and len(found) == len(given) and all(each in expected for each in found), ended.err
