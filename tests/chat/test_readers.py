import json

import pytest

from forerun.chat.parts import Arguments, CallStart, Text
from forerun.chat.readers import ForcedCallReader, FreeCallReader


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
                case Text(more):
                    content += more
        results.append((content, [(name, json.loads(arguments)) for name, arguments in calls]))
    assert all(result == results[0] for result in results)
    return results[0]


ADD = '{"name": "add", "arguments": {"a": 1}}'
NOTE = '{"arguments": {"text": "</tool_call> }\\" 日本"}, "name": "note"}'
ADDED, NOTED = ("add", {"a": 1}), ("note", {"text": '</tool_call> }" 日本'})


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"<tool_call>\n{ADD}\n</tool_call>", "", [ADDED]),
        (f"\n<tool_call>{ADD}</tool_call>\n<tool_call>{NOTE}</tool_call>\n", "", [ADDED, NOTED]),
        (f"If 1 < 2:\n<tool_call>{ADD}</tool_call> Done.", "If 1 < 2:\nDone.", [ADDED]),
        (f"<tool_call>[{ADD}, {NOTE}]</tool_call>", "", [ADDED, NOTED]),
        (f"<tool_call>{ADD}", "", [ADDED]),
        ('{"name": "add", "parameters": {"a": 1}}; {"name": "note"}', "", [ADDED, ("note", {})]),
        (f"<tool_call>{{oops</tool_call><tool_call>{ADD}</tool_call>", "<tool_call>{oops</tool_call>", [ADDED]),
    ],
)
def test_hermes_and_llama_calls_are_found(text, content, calls):
    assert read(lambda: FreeCallReader({"add", "note"}), text) == (content, calls)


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
    ],
)
def test_what_is_not_a_whole_call_of_a_known_tool_stays_content(text):
    assert read(lambda: FreeCallReader({"add"}), text) == (text, [])


def test_plain_text_is_not_held_back():
    assert FreeCallReader({"add"}).feed("Hello <tool", False) == [Text("Hello ")]


def test_without_parallel_calls_only_the_first_is_kept():
    assert read(lambda: FreeCallReader({"add", "note"}, many=False), f"{ADD};{NOTE}") == ("", [ADDED])


def test_forced_calls_are_cut_at_their_own_braces_only():
    tricky = {"text": '\\"}, {"name": "x", "arguments": {', "inner": {"name": "y", "list": [{}]}}
    text = json.dumps([{"name": "note", "arguments": tricky}, {"name": "add", "arguments": {}}])
    assert read(ForcedCallReader, text) == ("", [("note", tricky), ("add", {})])


def test_forced_arguments_flow_before_they_are_whole():
    assert ForcedCallReader().feed('{"name": "add", "parameters": {"a', False) == [CallStart("add"), Arguments('{"a')]
