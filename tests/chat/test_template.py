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
        ([{"role": "user"}], None, {}, "must be text"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], None, {}, "must be text"),
        ([{"role": "user", "content": "\ud800"}], None, {}, "lone surrogate"),
        (HELLO, "{{ raise_exception('Roles must alternate') }}", {}, "Roles must alternate"),
        (HELLO, "{% if %}", {}, "cannot render"),
        (HELLO, None, {"continue_final_message": True}, "add_generation_prompt"),
        (HELLO, None, {"variables": {"tokenize": True, "messages": []}}, "cannot set messages, tokenize"),
    ],
)
def test_what_cannot_be_rendered_is_refused_with_the_cause(tokenizer, messages, source, options, message):
    with pytest.raises(InputError, match=message):
        ChatTemplate(tokenizer, source=source).render(Conversation.read(messages, **options)).tokens()
