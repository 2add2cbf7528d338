"""Small chat templates with the rules of real ones, and a tokenizer that has their tags."""

import json

import tokenizers

from forerun.text.tokenizer import Tokenizer
from tests.tiny import write_tiny_tokenizer

REAL = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
    "allenai/OLMo-2-0425-1B-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
]
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]

_OPENING = "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"

ONE_CALL = (
    "<|start_header_id|>{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{% for m in messages %}"
    "{% if 'tool_calls' in m %}{% if m.tool_calls | length != 1 %}{{ raise_exception('One call only') }}{% endif %}"
    "(call {{ m.tool_calls[0].function.name }} {{ m.tool_calls[0].function.arguments | tojson }})"
    "{% else %}({{ m.role }} {{ m.content }}){% endif %}{% endfor %}"
)
"""Like Llama 3.1's: a turn has one call, and then no text."""

ALTERNATING = (
    "{% set skip = 1 if messages[0].role == 'system' else 0 %}{% for m in messages[skip:] %}"
    "{% if m.role != ('user', 'assistant')[loop.index0 % 2] %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    "({{ m.role }} {% if skip and loop.last and m.role == 'user' %}{{ messages[0].content }}|{% endif %}"
    "{{ m.content }}){% endfor %}"
)
"""Like Mistral's: the system message goes with the last turn, if that is the user's."""

NO_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    "({{ m.role }} {{ m.content }}){% endfor %}"
)
"""Like Gemma 2's."""

NO_CALLS = (
    "(system {% if messages[0].role == 'system' %}{{ messages[0].content.replace('/think', '') }}{% endif %}"
    "{% for tool in tools or [] %}{{ tool | string }} in <tool_call>{% endfor %})"
    "{% for m in messages if m.role in ('user', 'assistant', 'tool') %}({{ m.role }} {{ m.content }}){% endfor %}"
)
"""Like SmolLM3's: it shows tools but no calls, and only a first system message, which it edits."""

DESCRIBED = (
    "{% for tool in tools or [] %}{{ tool.function.name + ': ' + tool.function.description }}"
    "{% for name, each in tool.function.parameters.properties | items %}{{ name + each.description }}{% endfor %};"
    "{% endfor %}<tool_call>{% for m in messages %}({{ m.role }} {{ m.content }}){% endfor %}"
)
"""Like Hermes 3's and Command R's: it takes a tool's optional fields for granted."""

COMPLETE = (
    "{% if tools %}<|im_start|>tools:{{ tools | tojson }} in <tool_call><|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ m.name }}{{ m.tool_call_id }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>{% else %}{{ m.content | trim }}{% endif %}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.id }}{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}{{ note }}" + _OPENING
)
"""Like Qwen3's: it shows everything."""

KEYS_AS_TAGS = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{{ tool.function.description | tojson(ensure_ascii=true) }}"
    "{% for key in tool.function.parameters.properties %}<{{ key }}>{% endfor %}{% endfor %}<tool_call>"
    "{% for m in messages %}<|im_start|>{{ m.content }}{{ m.name }}<|im_end|>{% endfor %}" + _OPENING
)
"""Like Qwen3-Coder's: it puts brackets around a schema's keys. It also joins two fields with nothing between."""


def add_tags(folder, tags=TAGS, special=False):
    """Give the tokenizer in `folder` more added tokens."""
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    (backend.add_special_tokens if special else backend.add_tokens)(list(tags))
    backend.save(str(folder / "tokenizer.json"))


def tagged_tokenizer(folder, tags=TAGS, special=False):
    write_tiny_tokenizer(folder)
    add_tags(folder, tags, special)
    return Tokenizer(folder)


def say(role, content, **others):
    return {"role": role, "content": content, **others}


def call(name, arguments, identity="1"):
    arguments = arguments if isinstance(arguments, str | None) else json.dumps(arguments)
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, **others):
    return {"type": "function", "function": {"name": name, **others}}
