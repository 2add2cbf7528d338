"""Requests in the shapes that coding agents send."""

import json
from base64 import b64encode

import pytest
from anthropic.types import Message
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from forerun.server import dialects
from tests.chat.families import QWEN3
from tests.chat.templates import call, say, tool
from tests.server.scripted import scripted_server

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ASK = [say("user", "Read the note.")]
BODIES = {CHAT: {"messages": ASK}, RESPONSES: {"input": ASK}, MESSAGES: {"messages": ASK, "max_tokens": 999}}
COMMAND = {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"]}
CALLING = '<think>\nI run it.\n</think>\n\n<tool_call>\n{"name": "run", "arguments": {"cmd": "cat note"}}\n</tool_call>'
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "UElDVFVSRQ=="}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "UElDVFVSRQ=="}}
NOTE = {
    "type": "document",
    "title": "Birds",
    "source": {"type": "text", "media_type": "text/plain", "data": "A heron."},
}


@pytest.fixture(scope="module")
def running(tiny_target):
    with scripted_server(tiny_target, QWEN3) as server:
        yield server


@pytest.fixture
def served(running, monkeypatch):
    monkeypatch.setattr(dialects, "_noticed", set())
    running.worker.text, running.worker.stride = "Done.", 25
    running.engine.reset_prefix_cache()
    return running


def prompt_for(server, path, **fields):
    status, answer = server.call(path, BODIES[path] | fields)
    assert status == 200, answer
    return last_prompt(server)


def last_prompt(server):
    return server.engine.tokenizer.decode(server.worker.admitted[-1].tokens, skip_special_tokens=False)


def streamed(server, path, body):
    status, text = server.call(path, body | {"stream": True})
    assert status == 200, text
    return [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if line.startswith("data: {")]


def text(words, kind="text"):
    return {"type": kind, "text": words}


def after_a_call(path, result):
    """The fields of a request whose last message is a tool's result with these parts."""
    if path == CHAT:
        calling = say("assistant", None, tool_calls=[call("run", {})])
        return {"messages": [*ASK, calling, say("tool", result, tool_call_id="1")]}
    if path == RESPONSES:
        calling = {"type": "function_call", "call_id": "1", "name": "run"}
        return {"input": [*ASK, calling, {"type": "function_call_output", "call_id": "1", "output": result}]}
    calling = say("assistant", [{"type": "tool_use", "id": "1", "name": "run"}])
    return {"messages": [*ASK, calling, say("user", [{"type": "tool_result", "tool_use_id": "1", "content": result}])]}


def test_codexs_loop_runs_with_its_default_tools(served, caplog):
    def item(role, *texts):
        return {"type": "message", "id": "msg_1", "role": role, "content": [text(each, "input_text") for each in texts]}

    run = {"type": "function", "name": "run", "strict": False, "parameters": COMMAND}
    body = {
        "input": [item("developer", "Code."), item("developer", "Skills.", "Rights."), item("user", "Here."), *ASK],
        "tools": [
            run,
            {"type": "namespace", "name": "goals", "description": "Plans.", "tools": [run | {"name": "get_goal"}]},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread-1",
        "client_metadata": {"turn_id": "1"},
    }
    served.worker.text = CALLING
    first = streamed(served, RESPONSES, body)[-1]["response"]
    thoughts, calling = first["output"]
    assert (calling["name"], json.loads(calling["arguments"])) == ("run", {"cmd": "cat note"})
    prompt = last_prompt(served)
    assert "goals.get_goal" in prompt and "web_search" not in prompt

    served.worker.text = "A heron."
    result = {"type": "function_call_output", "id": "fco_1", "call_id": calling["call_id"], "output": "A heron stands."}
    body["input"] += [thoughts | {"encrypted_content": None}, calling, result]
    second = streamed(served, RESPONSES, body)[-1]["response"]
    assert (second["status"], second["output"][0]["content"][0]["text"]) == ("completed", "A heron.")
    assert last_prompt(served).startswith(prompt + CALLING)
    [line] = [each for each in caplog.records if each.name == dialects.__name__]
    assert "hosted tool web_search" in line.getMessage()


def test_opencodes_loop_runs_with_a_token_limit_near_the_context(served, caplog):
    largest = 2**53 - 1
    timeout = {"type": "integer", "minimum": -largest, "exclusiveMinimum": 0, "maximum": largest}
    parameters = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | COMMAND
    parameters["properties"] = COMMAND["properties"] | {"timeout": timeout}
    shared = {"max_tokens": 32_000, "stream_options": {"include_usage": True}}
    title = [say("system", "Write titles."), say("user", "Title this:"), *ASK]
    assert streamed(served, CHAT, shared | {"messages": title})[-1]["usage"]["completion_tokens"]

    served.worker.text = CALLING
    body = shared | {"messages": [say("system", "Code. " * 300), *ASK], "tool_choice": "auto"}
    body["tools"] = [tool("run", description="Runs it.", parameters=parameters)]
    choices = [choice for chunk in streamed(served, CHAT, body) for choice in chunk["choices"]]
    thoughts = "".join(choice["delta"].get("reasoning_content", "") for choice in choices)
    pieces = [piece for choice in choices for piece in choice["delta"].get("tool_calls", ())]
    arguments = "".join(piece["function"]["arguments"] for piece in pieces)
    assert (choices[-1]["finish_reason"], thoughts) == ("tool_calls", "\nI run it.\n")
    prompt = last_prompt(served)

    calling = say("assistant", "", reasoning_content=thoughts, tool_calls=[call("run", arguments, pieces[0]["id"])])
    body["messages"] += [calling, say("tool", "A heron stands.", tool_call_id=pieces[0]["id"])]
    streamed(served, CHAT, body)
    assert last_prompt(served).startswith(prompt + CALLING)
    assert not [each for each in caplog.records if each.name == dialects.__name__]


@pytest.mark.parametrize(
    ("path", "hosted", "forced"),
    [
        (CHAT, {"type": "web_search"}, {"type": "web_search"}),
        (RESPONSES, {"type": "web_search_preview"}, {"type": "web_search_preview"}),
        (RESPONSES, {"type": "file_search", "vector_store_ids": ["a"]}, {"type": "file_search"}),
        (RESPONSES, {"type": "code_interpreter", "container": {"type": "auto"}}, {"type": "code_interpreter"}),
        (RESPONSES, {"type": "image_generation"}, "required"),
        (MESSAGES, {"type": "web_search_20250305", "name": "web_search"}, {"type": "tool", "name": "web_search"}),
        (MESSAGES, {"type": "code_execution_20250825", "name": "code_execution"}, {"type": "any"}),
    ],
)
def test_a_hosted_tool_is_dropped_unless_it_is_forced(served, caplog, path, hosted, forced):
    assert prompt_for(served, path, tools=[hosted]) == prompt_for(served, path)
    status, answer = served.call(path, BODIES[path] | {"tools": [hosted], "tool_choice": forced})
    assert status == 400 and "tool_choice" in answer["error"]["message"]
    assert caplog.text.count(f"hosted tool {hosted['type']}") == 1


@pytest.mark.parametrize(
    ("path", "part"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": "data:image/png;base64,UElDVFVSRQ=="}}),
        (RESPONSES, {"type": "input_image", "image_url": "data:image/png;base64,UElDVFVSRQ=="}),
        (RESPONSES, {"type": "input_file", "file_data": b64encode(b"%PDF-1.7").decode()}),
        (MESSAGES, PICTURE),
        (MESSAGES, PDF),
        (MESSAGES, {"type": "tool_reference", "tool_name": "run"}),
    ],
)
def test_what_is_not_text_in_a_tools_result_becomes_a_note_in_its_place(served, path, part):
    prompt = prompt_for(served, path, **after_a_call(path, [text("Before"), part, text("After")]))
    note = prompt.split("Before\n")[1].split("\nAfter")[0]
    assert part["type"] in note and "left out" in note and "UElDVFVSRQ" not in prompt


@pytest.mark.parametrize(
    "block",
    [
        NOTE,
        NOTE | {"source": {"type": "base64", "media_type": "text/csv", "data": b64encode(b"A heron.").decode()}},
        NOTE | {"source": {"type": "content", "content": [text("A heron.")]}},
        {"type": "search_result", "title": "Birds", "source": "", "content": [text("A heron.")]},
    ],
)
def test_a_document_in_plain_text_is_read_in_a_message_and_in_a_result(served, block):
    assert "Birds\nA heron.\nWhich?" in prompt_for(served, MESSAGES, messages=[say("user", [block, text("Which?")])])
    assert "Birds\nA heron." in prompt_for(served, MESSAGES, **after_a_call(MESSAGES, [block]))


def test_a_chats_result_may_be_null_or_have_ollamas_images_or_the_parts_of_a_response(served):
    def prompt(content, **fields):
        *earlier, result = after_a_call(CHAT, content)["messages"]
        return prompt_for(served, CHAT, messages=[*earlier, result | fields])

    assert prompt(None) == prompt("") and prompt([text("Done", "input_text")]) == prompt("Done")
    assert "Done\n[A part of the type images was left out" in prompt("Done", images=["UElDVFVSRQ=="])


def file_part(path, data, prefix="data:application/octet-stream;base64,"):
    file = {"filename": "birds.csv", "file_data": prefix + b64encode(data).decode()}
    return {"type": "file", "file": file} if path == CHAT else {"type": "input_file", **file}


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_is_read_in_a_message_and_in_a_result(served, path, encoding):
    data, [field] = "Un héron.".encode(encoding), BODIES[path]
    asking = say("user", [file_part(path, data), text("Which?")])
    assert "birds.csv\nUn héron.\nWhich?" in prompt_for(served, path, **{field: [asking]})
    assert "birds.csv\nUn héron." in prompt_for(served, path, **after_a_call(path, [file_part(path, data, "")]))


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
@pytest.mark.parametrize("data", [b"%PDF-1.7\n", b"\x89PNG\r\n", b"PK\x03\x04\0\0\0\0", "Un héron".encode("cp1252")])
def test_a_users_file_that_is_not_unicode_text_is_refused(served, path, data):
    [field] = BODIES[path]
    status, answer = served.call(path, {field: [say("user", [file_part(path, data)])]})
    assert status == 400 and "must be Unicode text" in answer["error"]["message"]


def test_a_hosted_tools_calls_in_a_history_become_notes(served):
    search = {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "heron"}}
    prompt = prompt_for(served, RESPONSES, input=[*ASK, search, say("assistant", "It wades."), *ASK])
    assert "web_search_call of a hosted tool was left out.]\nIt wades." in prompt
    using = {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "heron"}}
    found = {"type": "web_search_tool_result", "tool_use_id": "1", "content": [{"encrypted_content": "c2VjcmV0"}]}
    prompt = prompt_for(served, MESSAGES, messages=[*ASK, say("assistant", [using, found, text("It wades.")]), *ASK])
    assert "web_search_tool_result of a hosted tool was left out.]\nIt wades." in prompt and "c2VjcmV0" not in prompt


def test_a_custom_tool_is_called_with_its_text_and_the_loop_goes_on(served):
    patch, grammar = '*** Begin Patch\n+say("é")\n*** End Patch', {"syntax": "lark", "definition": "start: hunk+"}
    body = {
        "input": ASK,
        "tools": [{"type": "custom", "name": "apply_patch", "format": {"type": "grammar", **grammar}}],
    }
    written = json.dumps({"name": "apply_patch", "arguments": {"input": patch}}, ensure_ascii=False)
    served.worker.text = f"<tool_call>\n{written}\n</tool_call>"
    events = list(map(TypeAdapter(ResponseStreamEvent).validate_python, streamed(served, RESPONSES, body)))
    response = events[-1].response
    [calling] = response.output
    assert (calling.type, calling.name, calling.input) == ("custom_tool_call", "apply_patch", patch)
    assert "".join(each.delta for each in events if each.type.endswith(".delta")) == patch
    assert "start: hunk+" in last_prompt(served)

    result = {"type": "custom_tool_call_output", "call_id": calling.call_id, "output": "Patched."}
    resent = prompt_for(served, RESPONSES, **body | {"input": [*ASK, calling.model_dump(), result]})
    assert written in resent and "Patched." in resent
    assert prompt_for(served, RESPONSES, **body | {"input": [result]}, previous_response_id=response.id) == resent
    prompt_for(served, RESPONSES, **body, tool_choice={"type": "custom", "name": "apply_patch"})
    assert "apply_patch" in json.dumps(served.worker.admitted[-1].params.json_schema)


def test_codexs_request_for_a_model_that_it_knows_is_taken(served, caplog):
    tools = [{"type": "namespace", "name": "functions", "tools": [{"type": "custom", "name": "exec"}]}]
    item = {"type": "additional_tools", "role": "developer", "tools": tools}
    prompt = prompt_for(served, RESPONSES, input=[item, *ASK], text={"verbosity": "low"})
    assert "functions.exec" in prompt and prompt == prompt_for(served, RESPONSES, tools=tools)
    assert prompt_for(served, CHAT, verbosity="low") == prompt_for(served, CHAT)
    assert caplog.text.count("verbosity low") == 1


def test_a_users_pdf_is_refused(served):
    status, answer = served.call(MESSAGES, BODIES[MESSAGES] | {"messages": [say("user", [PDF])]})
    assert status == 400 and "messages.0.content.0 has the type 'PDF document'" in answer["error"]["message"]


@pytest.mark.parametrize("display", ["updates", "titles"])
def test_any_display_but_omitted_shows_the_thoughts(served, display):
    served.worker.text = "<think>Hm</think>Done."
    _, answer = served.call(MESSAGES, BODIES[MESSAGES] | {"thinking": {"type": "adaptive", "display": display}})
    assert answer["content"][0]["thinking"] == "Hm"


def test_a_message_of_no_tokens_only_fills_the_cache(served):
    body = BODIES[MESSAGES] | {"system": "Code. " * 50}
    answer = Message.model_validate(served.call(MESSAGES, body | {"max_tokens": 0})[1])
    assert (answer.content, answer.stop_reason, answer.usage.output_tokens) == ([], "max_tokens", 0)
    assert served.call(MESSAGES, body)[1]["usage"]["cache_read_input_tokens"] >= answer.usage.input_tokens - 16
    events = streamed(served, MESSAGES, body | {"max_tokens": 0})
    assert [event["type"] for event in events] == ["message_start", "message_delta", "message_stop"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [(CHAT, {"stop": ["", "."]}), (RESPONSES, {"stop": ["", "."]}), (MESSAGES, {"stop_sequences": ["", "."]})],
)
def test_an_empty_stop_string_stops_nothing(served, path, fields):
    status, answer = served.call(path, BODIES[path] | fields)
    assert status == 200 and '"Done"' in json.dumps(answer)


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_a_chat_shows_and_forces_only_the_allowed_tools(served, mode):
    tools = [tool("read_it"), tool("burn_it")]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools[:1]}}
    prompt = prompt_for(served, CHAT, tools=tools, tool_choice=allowed)
    schema = json.dumps(served.worker.admitted[-1].params.json_schema)
    assert "read_it" in prompt and "burn_it" not in prompt + schema
    assert ("read_it" in schema) == (mode == "required")
    _, answer = served.call(CHAT, BODIES[CHAT] | {"tools": tools[1:], "tool_choice": allowed})
    assert "names read_it, which is not in tools" in answer["error"]["message"]


def test_a_billing_header_that_changes_with_each_request_is_dropped(served):
    header = "x-anthropic-billing-header: cc_version=2.1; cch=a1b2c;"
    plain = prompt_for(served, MESSAGES, system="Code.")
    for system in [text(header), text("Code.")], f"{header}\nCode.", f"{header}\n\nCode.":
        assert prompt_for(served, MESSAGES, system=system) == plain
    assert prompt_for(served, MESSAGES, system=[text(header)]) == prompt_for(served, MESSAGES)
    # A proxy may have translated the request.
    assert header not in prompt_for(served, CHAT, messages=[say("system", [text(header), text("Code.")]), *ASK])
    assert header in prompt_for(served, MESSAGES, messages=[say("user", header)])


@pytest.mark.parametrize(
    ("path", "field"), [(CHAT, "messages"), (RESPONSES, "input"), (MESSAGES, "messages"), ("/v1/completions", "prompt")]
)
def test_a_prompt_past_the_context_is_refused_in_both_vendors_words(served, path, field):
    long = "A" * 40_000
    _, answer = served.call(path, {"max_tokens": 1, field: long if field == "prompt" else [say("user", long)]})
    assert answer["error"]["message"].startswith("prompt is too long: This model's maximum context length is 32768 ")


@pytest.mark.parametrize(
    ("metadata", "status"),
    [
        ({f"{place:064}": "v" * 512 for place in range(16)}, 200),
        ({"k" * 65: "v"}, 400),
        ({"k": "v" * 513}, 400),
        (dict.fromkeys(map(str, range(17)), "v"), 400),
    ],
)
def test_a_responses_metadata_has_openais_limits(served, metadata, status):
    answered, answer = served.call(RESPONSES, BODIES[RESPONSES] | {"metadata": metadata})
    assert answered == status
    assert answer["metadata"] == metadata if status == 200 else answer["error"]["param"].startswith("metadata")
