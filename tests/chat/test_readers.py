import json
from itertools import groupby

import pytest

from forerun import SamplingParams, Update
from forerun.chat.conversation import Conversation, Tool
from forerun.chat.parts import Arguments, CallStart, Reasoning, Text
from forerun.chat.readers import Expected, FreeReader
from forerun.chat.request import ChatRequest
from forerun.chat.template import ChatTemplate
from forerun.chat.turn import next_turn
from forerun.text.detokenizer import Detokenizer
from forerun.text.stops import StopFinder
from tests.chat.templates import TAGS, say, tagged_tokenizer, tool


def reader_of(*names, **expected):
    return FreeReader(Expected(tools={name: Tool({"name": name}) for name in names}, **expected))


def forced_reader():
    return reader_of("add", "note", openers=(), only_calls=True, eager=True, thoughts=None)


def read(new_reader, text):
    """The content and the calls, which must be the same however the text is cut."""
    results = []
    for size in 1, 2, 5, 13, len(text) or 1:
        reader, content, calls = new_reader(), "", []
        pieces = [piece for at in range(0, len(text), size) for piece in reader.feed(text[at : at + size], False)]
        for piece in pieces + reader.feed("", True):
            match piece:
                case CallStart(name):
                    calls.append([name, ""])
                case Arguments(more):
                    calls[-1][1] += more
                case Text(more) | Reasoning(more):
                    content += more
        results.append((content, [(name, json.loads(arguments)) for name, arguments in calls]))
    assert all(result == results[0] for result in results)
    return results[0]


ADD = '{"name": "add", "arguments": {"a": 1}}'
NOTE = '{"arguments": {"text": "</tool_call> }\\" 日本"}, "name": "note"}'
THOUGHT = f"<think>Maybe <tool_call>{NOTE}</tool_call> no.</think>"
ADDED, NOTED = ("add", {"a": 1}), ("note", {"text": '</tool_call> }" 日本'})


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"<tool_call>\n{ADD}\n</tool_call>", "", [ADDED]),
        (f"\n<tool_call>{ADD}</tool_call>\n<tool_call>{NOTE}</tool_call>\n", "", [ADDED, NOTED]),
        (f"If 1 < 2:\n<tool_call>{ADD}</tool_call> Done.", "If 1 < 2:\nDone.", [ADDED]),
        (f"<tool_call>[{ADD}, {NOTE}]</tool_call>", "", [ADDED, NOTED]),
        (f"<tool_call>{ADD}", "", [ADDED]),
        ('<tool_call>{"name": "note", "arguments": {"text": "a\n\tb"}}', "", [("note", {"text": "a\n\tb"})]),
        ('<tool_call>{"name": "add", "arguments": null}</tool_call>', "", [("add", {})]),
        ('<tool_call>{"name": "add", "arguments": ""}</tool_call>', "", [("add", {})]),
        ('<tool_call>{"name": "add", "arguments": "{\\"a\\": 1}"}</tool_call>', "", [ADDED]),
        (f"{THOUGHT}<tool_call>{ADD}</tool_call>", THOUGHT, [ADDED]),
        (f"\n{THOUGHT}\n\n{ADD}", f"\n{THOUGHT}", [ADDED]),
        (f"Well. {THOUGHT}<tool_call>{ADD}</tool_call>", f"Well. {THOUGHT}", [ADDED]),
        (f"{ADD}{THOUGHT}{ADD}", THOUGHT, [ADDED, ADDED]),
        (f"It is <think>.<tool_call>{ADD}</tool_call>", "It is <think>.", [ADDED]),
        ('{"name": "add", "parameters": {"a": 1}}; {"name": "note"}', "", [ADDED, ("note", {})]),
        (f"<tool_call>{{oops</tool_call><tool_call>{ADD}</tool_call>", "<tool_call>{oops</tool_call>", [ADDED]),
    ],
)
def test_hermes_and_llama_calls_are_found(text, content, calls):
    assert read(lambda: reader_of("add", "note"), text) == (content, calls)


@pytest.mark.parametrize(
    "text",
    [
        "",
        " \n",
        "Use <tool_ or <b>, then <tool_c",
        "<tool_call>",
        "</tool_call>",
        " <tool_call> is a tag",
        f"For example {ADD}",
        '{"name": "add", "age": 3}',
        '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>',
        '<tool_call>{"name": ["add"], "arguments": {}}</tool_call>',
        '<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>',
        '<tool_call>{"name": "add", "arguments": {"a": ',
        "<tool_call>[]</tool_call>",
        '<tool_call>{"name": "add", "arguments": "one"}</tool_call>',
        '<tool_call>{"name": "add", "arguments": [1]}</tool_call>',
        f"<think>Maybe <tool_call>{ADD}</tool_call> or </thi",
    ],
)
def test_what_is_not_a_whole_call_of_a_known_tool_stays_content(text):
    assert read(lambda: reader_of("add"), text) == (text, [])


def test_plain_text_is_not_held_back():
    assert reader_of("add").feed("Hello <tool", False) == [Text("Hello ")]


def test_without_parallel_calls_only_the_first_is_kept():
    assert read(lambda: reader_of("add", "note", many_calls=False), f"{ADD};{NOTE}") == ("", [ADDED])


def test_forced_calls_are_cut_at_their_own_braces_only():
    tricky = {"text": '\\"}, {"name": "x", "arguments": {', "inner": {"name": "y", "list": [{}]}}
    text = json.dumps([{"name": "note", "arguments": tricky}, {"name": "add", "arguments": {}}])
    assert read(forced_reader, text) == ("", [("note", tricky), ("add", {})])


def test_forced_arguments_flow_before_they_are_whole():
    assert forced_reader().feed('{"name": "add", "parameters": {"a": "b', False) == [
        CallStart("add"),
        Arguments('{"a": "b'),
    ]
    assert forced_reader().feed('[{"name": "ad', True) == []


def test_arguments_are_valid_unicode_whatever_the_model_escapes():
    _, arguments = reader_of("add").feed('{"name": "add", "arguments": {"a": "\\ud800é"}}', True)
    assert arguments.text == '{"a": "\\ud800é"}'


def answer(tokenizer, text, messages=None, source=None, stops=(), **options):
    """The parts of an answer that comes token by token, with neighbours of one kind joined."""
    conversation = Conversation.read(messages or [say("user", "Sum.")], [tool("add"), tool("note")], **options)
    reader = next_turn(ChatTemplate(tokenizer, source=source), ChatRequest(conversation, SamplingParams())).new_reader()
    detokenizer, finder, parts = Detokenizer(tokenizer), StopFinder(stops), []
    for token in tokenizer.encode(text):
        written = detokenizer.add(token)
        parts += reader.read(Update(0, finder.add(written)[0], [token], token_texts=[written]))
    parts += reader.read(Update(0, finder.flush(), finish_reason="stop"))
    runs = groupby((part for part in parts if not getattr(part, "is_tag", False)), type)
    return [next(run) if kind is CallStart else kind("".join(part.text for part in run)) for kind, run in runs]


CALLED = [CallStart("add"), Arguments('{"a": 1}')]


@pytest.mark.parametrize("stops", [(), ["Sure.{never"]])
def test_tags_that_are_special_tokens_are_read_but_not_shown(tmp_path, stops):
    tokenizer = tagged_tokenizer(tmp_path, [*TAGS, "<|tool_call|>"], special=True)
    assert answer(tokenizer, f"{THOUGHT}Sure.<tool_call>{ADD}</tool_call><|im_end|>", stops=stops) == [
        Reasoning(f"Maybe {NOTE.replace('</tool_call>', '')} no."),
        Text("Sure."),
        *CALLED,
    ]
    assert answer(tokenizer, f"Sure.<|tool_call|>[{ADD}]", stops=stops) == [Text("Sure."), *CALLED]
    assert answer(tokenizer, "Sure.<tool_call>{oops</tool_call>", stops=stops) == [Text("Sure.{oops")]


def test_reasoning_that_the_prompt_has_opened_hides_its_calls(tmp_path):
    tokenizer = tagged_tokenizer(tmp_path)
    text = f"<tool_call>{NOTE}</tool_call></think><tool_call>{ADD}</tool_call>"
    expected = [Reasoning(f"<tool_call>{NOTE}</tool_call>"), *CALLED]
    assert answer(tokenizer, text, source="{% for m in messages %}{{ m.content }}{% endfor %}<think>\n") == expected
    begun = say("user", "Sum."), say("assistant", "<think>Maybe")
    assert answer(tokenizer, text, begun, add_generation_prompt=False, continue_final_message=True) == expected
    assert answer(tokenizer, ADD, [say("user", "<think>")]) == CALLED
