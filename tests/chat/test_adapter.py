"""Conversations as agents send them, through templates that each lack something."""

import json
import re

import pytest
from huggingface_hub import snapshot_download
from openai.types.chat import ChatCompletionMessage

from forerun import InputError
from forerun.chat.conversation import Conversation
from forerun.chat.template import ChatTemplate
from forerun.text.tokenizer import Tokenizer
from tests.chat.families import GEMMA3, GEMMA4, GPT_OSS, HERMES3, MISTRAL, QWEN35, SMOLLM3
from tests.chat.templates import (
    ALTERNATING,
    COMPLETE,
    DESCRIBED,
    NO_CALLS,
    NO_SYSTEM,
    ONE_CALL,
    REAL,
    TOKENIZER_FILES,
    call,
    say,
    tool,
)

WEATHER = tool("weather", description="Tells it.", parameters={"type": "object", "properties": {}})
ASK = say("user", "Ask")
OSLO, ROME = call("weather", {"city": "Oslo"}, "1"), call("weather", {"city": "Rome"}, "2")
SPELLED = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@pytest.fixture(scope="module")
def tokenizer(tiny_target):
    return Tokenizer(tiny_target)


@pytest.fixture
def render(tokenizer):
    def render(source, *messages, tools=None, **options):
        template = ChatTemplate(tokenizer, source=source)
        return template.render(Conversation.read(messages, tools, **options)).text

    return render


def calling(*calls, text=None):
    return say("assistant", text, tool_calls=list(calls))


def result(text, identity="1"):
    return say("tool", text, tool_call_id=identity)


@pytest.mark.parametrize("source", [None, ONE_CALL, NO_CALLS, COMPLETE, ALTERNATING])
@pytest.mark.parametrize("arguments", ['{"city": "Os', "[1,  2]", '{"a": NaN}', '{"a": "\\ud800"}', "[" * 5000])
def test_arguments_that_are_no_json_object_go_on_as_they_were(render, source, arguments):
    prompt = render(source, ASK, calling(call("weather", arguments)), result("Bad JSON"), tools=[WEATHER])
    assert f'": {arguments}}}' in prompt and "Bad JSON" in prompt


@pytest.mark.parametrize(
    ("arguments", "shown"), [(None, "{}"), ("", "{}"), ("null", "{}"), ('"{\\"a\\":1}"', '{"a": 1}')]
)
def test_arguments_that_are_missing_or_encoded_twice_are_an_object(render, arguments, shown):
    assert render(ONE_CALL, ASK, calling(call("f", arguments))).endswith(f"(call f {shown})")


def test_two_calls_follow_each_other_with_their_results_where_a_turn_holds_one(render):
    prompt = render(
        ONE_CALL, ASK, calling(OSLO, ROME), result("Hot", "2"), result("Cold", "1"), result("Odd", "3"), ASK
    )
    assert prompt.partition("(user Ask)")[2] == (
        '(call weather {"city": "Oslo"})(tool Cold)(call weather {"city": "Rome"})(tool Hot)(tool Odd)(user Ask)'
    )


def texts_after_calls(prompt):
    return re.findall(r"\((?:tool|user) ([^)]*)\)", prompt.partition("(assistant")[2])


@pytest.mark.parametrize(
    ("replies", "shown"),
    [
        ([result("Hot", "2"), result("Cold", "1")], ["Cold", "Hot"]),
        ([result("Hot", "2"), say("user", "Hurry"), result("Cold", "1")], ["Cold", "Hot", "Hurry"]),
        ([result("Hot", "2"), ASK], ["This call gave no result.", "Hot", "Ask"]),
        ([result("Cold", "1"), ASK], ["Cold", "Ask"]),
        ([say("tool", "Cold"), say("tool", "Hot")], ["Cold", "Hot"]),
        ([say("tool", "Hot"), result("Cold", "1")], ["Cold", "Hot"]),
        ([result("Again", "1"), result("Twice", "1"), result("Hot", "2")], ["Again", "Hot", "Twice"]),
    ],
)
def test_results_follow_in_the_order_of_their_calls(render, replies, shown):
    for turns in [calling(OSLO, ROME)], [calling(OSLO), calling(ROME)]:
        assert texts_after_calls(render(NO_CALLS, ASK, *turns, *replies)) == shown


def test_results_without_ids_are_paired_by_their_names(render):
    calls = calling(call("weather", {}, None), call("clock", {}, None))
    prompt = render(NO_CALLS, ASK, calls, say("tool", "Noon", name="clock"), say("tool", "Cold", name="weather"))
    assert texts_after_calls(prompt) == ["Cold", "Noon"]


def test_a_result_of_an_earlier_turn_is_not_taken_for_that_of_the_latest_call(render):
    prompt = render(NO_CALLS, ASK, calling(OSLO), ASK, calling(call("clock", {}, "2")), result("Cold", "1"))
    assert texts_after_calls(prompt)[-1] == (
        "<tool_response>\nThe result of an earlier call of weather:\nCold\n</tool_response>"
    )


@pytest.mark.parametrize(
    ("source", "messages", "ending"),
    [
        (MISTRAL, [ASK, calling(OSLO), result("Cold"), say("user", "Stop")], "Cold...<|im_end|>[INST]Stop[/INST]"),
        (MISTRAL, [ASK, calling(OSLO), say("user", "Stop")], "no result....<|im_end|>[INST]Stop[/INST]"),
        (MISTRAL, [ASK, say("assistant", ""), ASK], "[INST]Ask[/INST]...<|im_end|>[INST]Ask[/INST]"),
        (
            GEMMA3,
            [say("system", "Be"), say("assistant", "Hello"), ASK],
            "user Be\n\n<|im_end|><|im_start|>assistant Hello<|im_end|>"
            "<|im_start|>user Ask<|im_end|><|im_start|>assistant ",
        ),
        (QWEN35, [say("system", "Be")], "Be<|im_end|>\n<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n<think>\n"),
    ],
    ids=["user after a result", "user after a call", "empty turn", "greeting", "no user"],
)
def test_an_empty_turn_stands_where_a_template_demands_one(render, source, messages, ending):
    assert render(source, *messages).endswith(ending)


@pytest.mark.parametrize("source", [QWEN35, MISTRAL, GEMMA3, GPT_OSS, SMOLLM3])
@pytest.mark.parametrize("last", [[say("user", "Last")], [calling(OSLO) | {"reasoning": "Hm"}, result("Last")]])
def test_a_late_system_message_stays_in_its_place_and_changes_nothing_before_it(render, source, last):
    messages = [say("system", "Be"), ASK, *([say("assistant", "Well")] if len(last) == 1 else []), *last]
    before, after = (render(source, *messages, *more, tools=[WEATHER]) for more in ([], [say("system", "Remember")]))
    shared = before[: before.index("Last")]
    assert after.startswith(shared) and "Remember" in after[len(shared) :]


def test_a_system_message_that_the_template_would_move_to_the_top_stays_in_its_place(render):
    source = (
        "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join }}"
        "{% for m in messages if m.role != 'system' %}({{ m.role }} {{ m.content }}){% endfor %}"
    )
    assert render(source, say("system", "a"), ASK, say("system", "b")) == "a(user Ask)(user b)"


@pytest.mark.parametrize("source", [GEMMA4, GPT_OSS])
def test_text_before_a_call_outlasts_the_thoughts_of_its_turn(render, source):
    turns = [ASK, calling(OSLO, text="Wait.") | {"reasoning": "Hm"}, result("Cold")]
    assert "Hm\n\nWait." in render(source, *turns)
    later = render(source, *turns, say("assistant", "Done"), ASK)
    assert "Hm" not in later and later.index("Wait.") < later.index("Oslo")


def test_text_before_a_call_outlasts_a_stray_result_that_becomes_a_users_turn(render):
    assert "Wait." in render(GEMMA4, ASK, calling(OSLO, text="Wait."), result("Cold"), result("Odd", "7"))


def test_a_call_just_before_a_prefill_is_kept(render):
    options = {"add_generation_prompt": False, "continue_final_message": True}
    assert render(GEMMA3, ASK, calling(OSLO), say("assistant", "So"), **options).endswith(f"{SPELLED}\n\nSo")


def test_a_refusal_that_no_probe_foresaw_is_met_with_plain_turns(render):
    source = (
        "{% if messages[4] and messages[4].role == 'tool' %}{{ raise_exception('Not here') }}{% endif %}" + NO_CALLS
    )
    prompt = render(source, ASK, say("assistant", "a"), ASK, calling(OSLO), result("Cold"))
    assert prompt.endswith(f"(assistant {SPELLED})(user <tool_response>\nCold\n</tool_response>)")


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}",
        "{% for tool in tools %}{% endfor %}{% for m in messages %}{{ m.content }}{% endfor %}",
        "{% for m in messages %}{{ m.thinking + m.content if m.role == 'assistant' else m.content }}{% endfor %}",
    ],
    ids=["parts", "tools", "thoughts"],
)
def test_a_template_gets_its_input_in_the_form_that_it_takes_for_granted(render, source):
    assert render(source, say("user", "a"), say("assistant", "b"), say("user", "c")) == "abc"


def with_parameters(**properties):
    return tool("edit", description="Edits.", parameters={"type": "object", "properties": properties})


def test_parameters_with_the_names_of_keywords_are_shown_like_any_other(render):
    def prompt(first, second):
        inner = {"type": "object", "description": "Outer", "properties": {first: {"type": "number"}}}
        return render(GEMMA4, ASK, tools=[with_parameters(**{first: {"type": "string"}, second: inner})])

    assert prompt("description", "type") == prompt("aaa", "zzz").replace("aaa", "description").replace("zzz", "type")


@pytest.mark.parametrize(
    ("source", "parameter"),
    [
        (GPT_OSS, {"type": "integer", "enum": [1, 2], "default": 1}),
        (GPT_OSS, {"type": "object", "properties": {"inner": {"type": "string"}}}),
        (HERMES3, {"type": ["string", "null"]}),
        (GEMMA4, {"anyOf": [{"type": "string"}, {"type": "null"}]}),
    ],
)
def test_what_a_template_refuses_or_drops_of_a_schema_joins_the_description(render, source, parameter):
    prompt = render(source, ASK, tools=[with_parameters(odd=parameter, plain={"type": "string"}), WEATHER])
    note = json.dumps({"properties": {"odd": parameter}})
    assert f"Edits. More of the JSON schema of its arguments: {note}" in prompt.replace('\\"', '"')
    assert prompt.count("More of") == 1 and "plain" in prompt


@pytest.mark.parametrize("source", [GEMMA4, GPT_OSS, HERMES3])
@pytest.mark.parametrize(
    "parameters", [{"properties": ["a"]}, {"properties": {"a": True, "b": {"type": 7, "enum": 1}}, "required": "a"}]
)
def test_a_malformed_schema_is_shown_too(render, source, parameters):
    assert "Edits." in render(source, ASK, tools=[tool("edit", description="Edits.", parameters=parameters)])


def test_a_schema_that_a_template_prints_whole_is_left_as_it_is(render):
    odd = with_parameters(type={"type": ["string", "null"]}, level={"enum": [1, 2], "default": 1})
    assert json.dumps([odd]) in render(COMPLETE, ASK, tools=[odd])


def test_text_beside_a_call_is_kept(render):
    assert render(ONE_CALL, ASK, calling(OSLO, ROME, text="Wait.")).endswith(
        '(assistant Wait.\n{"name": "weather", "parameters": {"city": "Oslo"}})(call weather {"city": "Rome"})'
    )


def test_turns_in_a_row_are_joined_only_where_roles_must_alternate(render):
    turns = [say("user", "a"), say("user", "b"), say("assistant", "c"), say("assistant", "d"), say("user", "e")]
    assert render(ALTERNATING, *turns) == "(user a\n\nb)(assistant c\n\nd)(user e)"
    assert render(NO_SYSTEM, *turns) == "(user a)(user b)(assistant c)(assistant d)(user e)"
    assert render(ALTERNATING, ASK, calling(OSLO), result("Cold"), ASK).endswith(
        "(user <tool_response>\nCold\n</tool_response>\n\nAsk)"
    )


def test_every_system_and_developer_message_reaches_the_model(render):
    messages = [say("system", "a"), say("developer", "b"), ASK, say("system", "c")]
    assert render(NO_CALLS, *messages) == "(system a\n\nb)(user Ask)(user c)"
    assert render(ALTERNATING, *messages) == "(user a\n\nb|Ask\n\nc)"
    assert render(ONE_CALL, *messages).endswith("(system a)(system b)(user Ask)(system c)")
    assert render(ALTERNATING, say("system", "a"), ASK, say("assistant", "b")) == "(user a\n\nAsk)(assistant b)"
    assert render(ALTERNATING, say("system", "a"), *[ASK, say("assistant", "b")] * 40).startswith("(user a\n\nAsk)")


def test_a_template_that_refuses_the_system_role_gets_it_and_the_tools_as_a_users_text(render):
    assert render(NO_SYSTEM, say("system", "a"), ASK) == "(user a\n\nAsk)"
    prompt = render(NO_SYSTEM, ASK, tools=[WEATHER])
    assert prompt.startswith("(user You can call") and "Tells it." in prompt and prompt.endswith("\n\nAsk)")


def test_a_message_that_the_template_would_drop_is_not_lost_in_silence(render, caplog):
    for around in [ASK], [ASK, say("assistant", "a")] * 20:
        with pytest.raises(InputError, match="leave out a message with the role 'document'"):
            render(NO_CALLS, *around, say("document", "a"), *around)
    assert render("{{ messages[-1].content }}", say("user", "a"), say("assistant", "b"), ASK) == "Ask"
    assert "shows only some" in caplog.text


def test_a_call_is_written_into_its_turn_where_the_template_shows_none(render):
    prompt = render(NO_CALLS, ASK, calling(OSLO, text="Wait."), result("Cold"), tools=[WEATHER])
    assert prompt == f"(system {WEATHER} in <tool_call>)(user Ask)(assistant Wait.\n{SPELLED})(tool Cold)"


def test_a_tool_needs_no_description_and_no_parameters(render):
    bare = tool("clock"), tool("add", description=None, parameters={"properties": {"a": {"type": "number"}}})
    assert render(DESCRIBED, ASK, tools=bare).startswith("clock: ;add: a;")
    assert '[{"type": "function", "function": {"name": "clock"}}]' in render(COMPLETE, ASK, tools=bare[:1])


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"content": None, "refusal": "No."}, "No."),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, "No."),
        ({"content": "Yes.", "reasoning": "Hm", "reasoning_content": "Hm"}, "<think>Hm</think>Yes."),
        ({"content": [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "a"}]}, "<think>Hm</think>a"),
        ({"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}]}, "<think>Hm</think>"),
        ({"content": [{"type": "redacted_thinking", "data": "abc"}, {"type": "text", "text": "Yes."}]}, "Yes."),
        ({"function_call": {"name": "f"}}, '<tool_call>{"name": "f", "arguments": {}}</tool_call>'),
    ],
)
def test_an_earlier_answer_comes_in_many_forms(render, fields, shown):
    assert f"assistant:{shown}<|im_end|>" in render(COMPLETE, ASK, {"role": "assistant"} | fields, ASK)


def test_a_message_of_the_openai_package_is_read_as_its_fields(render):
    message = ChatCompletionMessage.model_validate(calling(OSLO))
    assert render(COMPLETE, ASK, message) == render(COMPLETE, ASK, calling(OSLO))


def test_a_format_that_no_reader_knows_is_replaced_by_one_that_is_read(tokenizer):
    source = ONE_CALL.removeprefix("<|start_header_id|>")
    conversation = Conversation.read([ASK, calling(OSLO), result("Cold")], [WEATHER])
    read = ChatTemplate(tokenizer, source=source).render(conversation)
    assert read.text.endswith(f"(user Ask)(assistant {SPELLED})(user <tool_response>\nCold\n</tool_response>)")


@pytest.mark.weights
@pytest.mark.parametrize("name", REAL)
def test_a_real_template_shows_all_of_an_agents_conversation(name):
    tokenizer = Tokenizer(snapshot_download(name, allow_patterns=TOKENIZER_FILES))
    messages = [
        *(say(role, text) for role, text in [("system", "Alpha"), ("developer", "Beta"), ("user", "Gamma")]),
        say("user", "Delta"),
        calling(OSLO, call("weather", '{"city": "Ro', "2"), text="Epsilon"),
        result("Zeta"),
        result("Theta", "2"),
        say("assistant", None, refusal="Iota"),
        say("user", "Kappa"),
    ]
    words = ["Alpha", "Beta", "Gamma", "Delta", "Epsilon", "Oslo", '{"city": "Ro', "Zeta", "Theta", "Iota", "Kappa"]
    prompt = ChatTemplate(tokenizer).render(Conversation.read(messages, [tool("clock")]))
    assert sorted(words, key=prompt.text.index) == words and "clock" in prompt.text
