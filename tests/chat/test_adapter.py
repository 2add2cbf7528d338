"""Conversations as agents send them, through templates that each lack something."""

import pytest
from huggingface_hub import snapshot_download
from openai.types.chat import ChatCompletionMessage

from forerun import InputError
from forerun.chat.conversation import Conversation
from forerun.chat.template import ChatTemplate
from forerun.text.tokenizer import Tokenizer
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
    assert render(NO_CALLS, *messages) == "(system a\n\nb\n\nc)(user Ask)"
    assert render(ALTERNATING, *messages) == "(user a\n\nb\n\nc|Ask)"
    assert render(ONE_CALL, *messages).endswith("(system a)(system b)(user Ask)(system c)")
    assert render(ALTERNATING, say("system", "a"), ASK, say("assistant", "b")) == "(user a\n\nAsk)(assistant b)"
    assert render(ALTERNATING, say("system", "a"), *[ASK, say("assistant", "b")] * 40).startswith("(user a\n\nAsk)")


def test_a_template_that_refuses_the_system_role_says_so_but_still_gets_tools(render):
    with pytest.raises(InputError, match="No system role"):
        render(NO_SYSTEM, say("system", "a"), ASK)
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
