from datetime import date

import pytest

from forerun import InputError
from forerun.chat.conversation import Conversation
from forerun.chat.template import ChatTemplate
from forerun.config import EngineConfig
from forerun.text.tokenizer import Tokenizer
from tests.chat.templates import say, tool
from tests.chat.test_fronts import scripted_llm

ASK = [say("user", "Hi")]


@pytest.mark.parametrize(
    ("source", "prompt"),
    [
        ("{{ strftime_now('%B %d, %Y') }}", "March 05, 2024"),
        ("\n  {% if strftime_now is defined %}{{ 'On ' + strftime_now('%-d %b %y') }}{% endif %}", "\nOn 5 Mar 24"),
        ("{% macro yesterday() %}{{ strftime_now('%d') | int - 1 }}{% endmacro %}{{ yesterday() }}", "4"),
        ("{{ strftime_now('%A %H:%M, 100%%d') }}", "Tuesday 00:00, 100%d"),
    ],
)
def test_a_pinned_date_is_the_templates_today(tiny_target, source, prompt):
    template = ChatTemplate(Tokenizer(tiny_target), source=source, today=date(2024, 3, 5))
    assert template.render(Conversation.read(ASK)).text == prompt


def test_each_of_a_models_templates_gets_the_date(tiny_target):
    tokenizer = Tokenizer(tiny_target)
    tokenizer.chat_template = {
        "default": "{{ strftime_now('%Y') }}",
        "tool_use": "{{ strftime_now('%m') }}{{ tools[0].function.name }}<tool_call>",
    }
    template = ChatTemplate(tokenizer, today=date(2024, 3, 5))
    prompts = [template.render(Conversation.read(ASK, tools)).text for tools in (None, [tool("add")])]
    assert prompts == ["2024", "03add<tool_call>"]


def test_the_setting_pins_the_date_and_without_it_the_date_is_todays(tiny_target):
    source = "{{ strftime_now('%Y-%m-%d') }}{{ messages[0].content }}"
    with scripted_llm(tiny_target, chat_template=source, chat_template_date=date(2024, 3, 5)) as llm:
        assert llm.chat(ASK)[0].prompt == "2024-03-05Hi"
    with scripted_llm(tiny_target, chat_template=source) as llm:
        before, prompt, after = date.today(), llm.chat(ASK)[0].prompt, date.today()
    assert prompt in (f"{before}Hi", f"{after}Hi")


def test_a_setting_that_is_no_date_is_refused():
    with pytest.raises(InputError, match="chat_template_date must be a date such as"):
        EngineConfig(model="m", chat_template_date="5 March")
