from functools import reduce

import pytest

from forerun import InputError
from forerun.chat.conversation import Conversation
from forerun.chat.template import ChatTemplate
from forerun.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def tokenizer(tiny_target):
    return Tokenizer(tiny_target)


def test_text_parts_are_joined_for_the_template(tokenizer):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    prompt = ChatTemplate(tokenizer).render(Conversation.read([{"role": "user", "content": parts}]))
    assert prompt.text == "<|im_start|>user\na\nb<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("messages", "source", "options", "message"),
    [
        ([], None, {}, "one or more messages"),
        ("hi", None, {}, "one or more messages"),
        (["hi"], None, {}, r"messages\[0\]"),
        ([{"role": "user"}], None, {}, "needs content"),
        ([{"role": "user", "content": [{"type": "text"}]}], None, {}, "needs its text"),
        ([*HELLO, {"role": "user", "content": [{"type": "image_url"}]}], None, {}, r"\[1\].*'image_url'.*only text"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], None, {}, "'input_audio'.*only text"),
        ([{"role": "user", "content": [{"type": "file", "text": "a"}]}], None, {}, "'file'.*only text"),
        ([{"role": "user", "content": "a", "images": ["abc"]}], None, {}, "images.*only text"),
        ([{"role": "user", "content": [{"type": "thinking", "thinking": "a"}]}], None, {}, "only an assistant"),
        ([{"role": "assistant", "tool_calls": "add"}], None, {}, "tool_calls: .* list"),
        ([{"role": "assistant", "tool_calls": [{"function": {}}]}], None, {}, "tool_calls.0.function.name"),
        (HELLO, None, {"tools": {"name": "add"}}, "must be a list"),
        (HELLO, None, {"tools": [{"function": "add"}]}, r"tools\[0\]"),
        (HELLO, None, {"tools": [lambda a: a]}, "cannot be described"),
        (HELLO, None, {"tools": [{"name": "add", "parameters": {"enum": {1, 2}}}]}, "not JSON"),
        (HELLO, None, {"variables": {"a": reduce(lambda inner, _: [inner], range(2000))}}, "too deeply"),
        ([{"role": "user", "content": "\ud800"}], None, {}, "lone surrogate"),
        (HELLO, "{{ raise_exception('Roles must alternate') }}", {}, "Roles must alternate"),
        (HELLO, "{% if %}", {}, "cannot render"),
        (HELLO, None, {"continue_final_message": True}, "add_generation_prompt"),
        (
            [*HELLO, {"role": "tool", "content": "a"}],
            None,
            {"continue_final_message": True, "add_generation_prompt": False},
            "a tool's result",
        ),
        (HELLO, None, {"variables": {"tokenize": True, "messages": []}}, "cannot set messages, tokenize"),
    ],
)
def test_what_cannot_be_rendered_is_refused_with_the_cause(tokenizer, messages, source, options, message):
    with pytest.raises(InputError, match=message):
        ChatTemplate(tokenizer, source=source).render(Conversation.read(messages, **options)).tokens()
