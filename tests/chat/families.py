"""A small chat template for each format of calls, with the rules and the tags of the family's own."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from forerun.text.tokenizer import Tokenizer
from tests.chat.templates import TAGS, add_tags
from tests.tiny import write_tiny_tokenizer


@dataclass(frozen=True)
class Family:
    format: str
    source: str
    published: str
    """The file of the real template among llama.cpp's `models/templates`."""
    special: tuple[str, ...] = ()
    plain: tuple[str, ...] = ()
    ends: tuple[str, ...] = ("<|im_end|>",)
    most_calls: int = 3
    reasons: bool = False
    unspellable: tuple[str, ...] = ()
    """What its template cannot write in a string."""
    dropped_opener: str = ""
    """How its prompts end, if its template shows no thoughts afterwards, not even those before a call."""

    def add_tags(self, folder):
        add_tags(folder, self.special, special=True)
        add_tags(folder, self.plain)

    def tokenizer(self, folder):
        write_tiny_tokenizer(folder)
        self.add_tags(folder)
        return Tokenizer(folder, self.source)


def _chatml(tools, assistant, opening=""):
    return (
        "{% if tools %}<|im_start|>system\n" + tools + "<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\n' }}{% if m.role == 'assistant' %}" + assistant + ""
        "{% else %}{{ m.content }}{% endif %}<|im_end|>{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}" + opening + "{% endif %}"
    )


def _refuses(condition, reason):
    return "{% if " + condition + " %}{{ raise_exception('" + reason + "') }}{% endif %}"


_SINCE_USER = "'user' not in messages[loop.index:] | map(attribute='role')"
_ONE_SYSTEM = _refuses("'system' in messages[1:] | map(attribute='role')", "The system message comes first")
_ALTERNATES = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    + _refuses("m.role != ('user', 'assistant')[loop.index0 % 2]", "Roles must alternate")
    + "{% endfor %}"
)
_THOUGHTS = (
    "{% if m.reasoning_content and "
    + _SINCE_USER
    + " %}<think>\n{{ m.reasoning_content | trim }}\n</think>\n\n{% endif %}"
)
_SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
_EACH_CALL = "{% for c in m.tool_calls %}{% set f = c.function %}"
_NEW_LINE = "{{ '\n' if m.content or not loop.first }}"
_CHECKED_ID = "{% if ID | length != 9 %}{{ raise_exception('An id has nine characters') }}{% endif %}{{ ID }}"

QWEN3 = _chatml(
    "{{ tools | tojson }} in <tool_call>",
    _THOUGHTS + "{{ m.content }}" + _EACH_CALL + _NEW_LINE + "<tool_call>\n{{ f | tojson }}\n</tool_call>{% endfor %}",
    _SWITCH,
)
SMOLLM3 = _chatml("{{ tools | tojson }} in <tool_call>", "{{ m.content }}", _SWITCH.replace("\n\n{%", "\n{%")).replace(
    "{% for m in messages %}", "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}"
)
_QWEN35_ROLES = _ONE_SYSTEM + _refuses("'user' not in messages | map(attribute='role')", "No user has asked")
QWEN35 = _QWEN35_ROLES + _chatml(
    "{{ tools | tojson }} in <tool_call>\n<function=NAME>",
    _THOUGHTS + "{{ m.content }}" + _EACH_CALL + _NEW_LINE + "<tool_call>\n<function={{ f.name }}>\n"
    "{% for key, value in f.arguments | items %}<parameter={{ key }}>\n"
    "{{ value | tojson if value is iterable and value is not string else value }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}",
    "<think>\n{% if enable_thinking is false %}{{ '\n' }}</think>\n\n{% endif %}",
)
LLAMA3 = "<|start_header_id|>" + _chatml(
    "{{ tools | tojson }}",
    "{% if m.tool_calls %}{% if m.tool_calls[1] %}{{ raise_exception('One call') }}{% endif %}" + _EACH_CALL + ""
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}{% endfor %}'
    "{% else %}{{ m.content }}{% endif %}",
)
GRANITE = _chatml("{{ tools | tojson }} after <|tool_call|>", "{{ m.content }}")
LFM2 = _chatml("List of tools: {{ tools | tojson }}", "{{ m.content }}")
LFM25 = _chatml(
    "List of tools: {{ tools | tojson }}",
    "{% if m.thinking %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_call_start|>["
    + _EACH_CALL
    + "{{ f.name }}({% for key, value in f.arguments | items %}"
    """{{ key }}={{ "'" + value + "'" if value is string else value | tojson if value is mapping else value }}"""
    "{{ ', ' if not loop.last }}{% endfor %}){{ ', ' if not loop.last }}{% endfor %}]<|tool_call_end|>{% endif %}",
)


def _mistral(calls):
    return (
        _ONE_SYSTEM
        + _ALTERNATES
        + "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{% if m.role == 'tool' %}[TOOL_RESULTS]" + _CHECKED_ID.replace("ID", "m.tool_call_id") + "{{ m.content }}"
        "{% elif m.tool_calls %}" + calls + "<|im_end|>{% elif m.role == 'assistant' %}{{ m.content }}<|im_end|>"
        "{% if not m.content %}{{ raise_exception('An empty turn') }}{% endif %}"
        "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
    )


_CALL_ID = _CHECKED_ID.replace("ID", "c.id")
NEMO = _mistral(
    "[TOOL_CALLS][" + _EACH_CALL + '{{ (f | tojson)[:-1] }}, "id": "' + _CALL_ID + '"}'
    "{{ ', ' if not loop.last }}{% endfor %}]"
)
MISTRAL = _mistral(
    _EACH_CALL + "[TOOL_CALLS]{{ f.name }}[CALL_ID]" + _CALL_ID + "[ARGS]{{ f.arguments | tojson }}{% endfor %}"
)
GEMMA4 = (
    '{% macro spell(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for key, each in v | dictsort %}{{ key }}:{{ spell(each) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for each in v %}{{ spell(each) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% elif v is boolean %}{{ v | lower }}{% else %}{{ v }}{% endif %}{% endmacro %}"
    "{% macro declare(schema) %}{% for key, each in (schema.properties or {}) | dictsort "
    "if key not in ('description', 'type', 'properties', 'required', 'nullable') %}"
    "{{ key }}:({{ each.description }} {{ each.type }} {{ each.enum }} {{ declare(each) }}){% endfor %}{% endmacro %}"
    "{% for t in tools or [] %}<|tool>{{ t.function.name }} {{ t.function.description }} "
    "{{ declare(t.function.parameters or {}) }}{% endfor %}{% for m in messages %}{% if m.role == 'tool' %}"
    "{% if (messages[:loop.index] | rejectattr('role', 'eq', 'tool') | list or [m])[-1].tool_calls %}"
    "<|tool_response>{{ m.content }}{% endif %}{% elif m.tool_calls %}<|turn>model\n"
    "{% if m.reasoning_content and " + _SINCE_USER + " %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>"
    "{% endif %}" + _EACH_CALL + ""
    "<|tool_call>call:{{ f.name }}{{ spell(f.arguments) }}<tool_call|>{% endfor %}"
    "{% else %}<|turn>{{ m.role }}\n{{ m.content }}<turn|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>model\n"
    "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}{% endif %}"
)
GPT_OSS = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}{% for t in tools or [] %}"
    "{{ ' // ' + t.function.description }} type {{ t.function.name }} = "
    "{% for key, each in t.function.parameters.properties | items %}"
    "// {{ each.description }} {{ key }}: {{ each.type }}"
    "{{ ' default: ' + each.default if each.enum and each.default is defined }}{% endfor %}{% endfor %}<|end|>"
    "{% set shown = messages[:1] + messages[1:] | rejectattr('role', 'eq', 'system') | list %}{% for m in shown %}"
    "{% if m.tool_calls %}{% if m.content and m.thinking %}{{ raise_exception('Both') }}{% elif m.thinking "
    "and not shown[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json"
    "<|message|>{{ f.arguments | tojson }}<|call|>{% else %}<|start|>{{ m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
QWEN38 = (
    "{% if enable_thinking is not false %}{% set effort = reasoning_effort or 'xhigh' %}"
    + _refuses("effort not in ('low', 'medium', 'xhigh')", "No such effort")
    + "Effort: {{ effort }}.{% endif %}"
    + QWEN35
)
HERMES3 = (
    "{% macro python(kind) %}{% if kind in ('string', 'integer', 'number', 'array', 'object') %}{{ kind }}"
    "{% else %}{% for each in kind %}{{ python(each) }}{% endfor %}{% endif %}{% endmacro %}"
) + _chatml(
    "{% for t in tools %}{% for key, each in t.function.parameters.properties | items %}{{ key }}: "
    "{{ python(each.type) }}{% endfor %}{{ t | tojson }}{% endfor %} in <tool_call>",
    "{% if m.tool_calls %}" + _EACH_CALL + "<tool_call>\n{{ f | tojson }}\n</tool_call>{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}",
)
GLM = (
    "{% if tools %}<|system|>{{ tools | tojson }} in <tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value>"
    "</tool_call>{% endif %}{% for m in messages %}{% if m.role == 'assistant' %}<|assistant|>"
    "{{ '<think>' + m.reasoning_content if m.reasoning_content and " + _SINCE_USER + " }}</think>{{ m.content }}"
    "{% if m.tool_calls %}" + _EACH_CALL + "<tool_call>{{ f.name }}{% for key, each in f.arguments | items %}"
    "<arg_key>{{ key }}</arg_key><arg_value>{{ each if each is string else each | tojson }}</arg_value>{% endfor %}"
    "</tool_call>{% endfor %}{% endif %}{% else %}{{ '<|observation|>' if m.role == 'tool' else '<|' + m.role + '|>' }}"
    "{{ m.content }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ '</think>' if enable_thinking is false else '<think>' }}{% endif %}"
)
NEMOTRON2 = _chatml(
    "{{ tools | tojson }} in <TOOLCALL>[...]</TOOLCALL>",
    "{{ m.content.split('</think>')[-1] | trim }}{% if m.tool_calls %}<TOOLCALL>["
    + _EACH_CALL
    + "{{ f | tojson }}{{ ', ' if not loop.last }}"
    "{% endfor %}]</TOOLCALL>{% endif %}",
    "<think>{{ '\n' }}",
)
GEMMA3 = (
    "{% set skip = 1 if messages[0].role == 'system' else 0 %}{% for m in messages[skip:] %}"
    + _refuses("(m.role == 'user') != (loop.index0 is even)", "Roles must alternate")
    + "<|im_start|>{{ m.role }} {{ messages[0].content + '\n\n' if skip and loop.first }}"
    "{{ m.content | trim }}<|im_end|>"
    "{% endfor %}{{ '<|im_start|>assistant ' if add_generation_prompt }}"
)
GEMMA2 = _refuses("messages[0].role == 'system'", "No system role") + GEMMA3

_MISTRAL_TAGS = ("[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[AVAILABLE_TOOLS]")
_LFM_TAGS = ("<|tool_call_start|>", "<|tool_call_end|>")
FAMILIES = {
    "qwen3": Family("hermes", QWEN3, "Qwen-Qwen3-0.6B", plain=tuple(TAGS), reasons=True),
    "smollm3": Family("hermes", SMOLLM3, "HuggingFaceTB-SmolLM3-3B", plain=tuple(TAGS), reasons=True),
    "qwen3.5": Family("qwen3_xml", QWEN35, "Qwen3.5-4B", plain=tuple(TAGS), reasons=True),
    "llama3": Family(
        "llama3_json",
        LLAMA3,
        "meta-llama-Llama-3.1-8B-Instruct",
        ("<|start_header_id|>", "<|python_tag|>", "<|eot_id|>"),
        ends=("<|im_end|>", "<|eot_id|>"),
        most_calls=1,
    ),
    "granite": Family(
        "granite",
        GRANITE,
        "ibm-granite-granite-3.3-2B-Instruct",
        ("<|tool_call|>", "<|end_of_text|>"),
        ends=("<|im_end|>", "<|end_of_text|>"),
    ),
    "lfm2": Family("lfm2", LFM2, "LFM2-8B-A1B", _LFM_TAGS),
    "lfm2.5": Family("lfm2", LFM25, "LFM2.5-8B-A1B", _LFM_TAGS, reasons=True, unspellable=("'", "\\")),
    "nemo": Family("mistral", NEMO, "mistralai-Mistral-Nemo-Instruct-2407", _MISTRAL_TAGS),
    "mistral": Family(
        "mistral", MISTRAL, "Mistral-Small-3.2-24B-Instruct-2506", (*_MISTRAL_TAGS, "[CALL_ID]", "[ARGS]")
    ),
    "gemma4": Family(
        "gemma4",
        GEMMA4,
        "google-gemma-4-31B-it",
        ("<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", '<|"|>'),
        ends=("<turn|>", "<|tool_response>"),
        reasons=True,
    ),
    "gpt-oss": Family(
        "openai",
        GPT_OSS,
        "openai-gpt-oss-120b",
        ("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"),
        ends=("<|call|>", "<|return|>"),
        most_calls=1,
        reasons=True,
    ),
}
FAMILIES["hermes3"] = Family("hermes", HERMES3, "NousResearch-Hermes-3-Llama-3.1-8B-tool_use", plain=tuple(TAGS))
_GLM_TURNS = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
_GLM_TAGS = (*TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
FAMILIES["glm"] = Family("glm45", GLM, "GLM-4.7-Flash", _GLM_TURNS, _GLM_TAGS, ("<|observation|>",), reasons=True)
FAMILIES["nemotron2"] = Family(
    "nemotron_json",
    NEMOTRON2,
    "NVIDIA-Nemotron-Nano-v2",
    ("<SPECIAL_10>", "<SPECIAL_11>", "<SPECIAL_12>"),
    ends=("<|im_end|>", "<SPECIAL_12>"),
    dropped_opener="<think>\n",
)
_ONLY_PUBLISHED = {
    "glm4.6": replace(FAMILIES["glm"], published="GLM-4.6"),
    "granite4": replace(
        FAMILIES["hermes3"],
        published="ibm-granite-granite-4.0",
        special=("<|end_of_text|>",),
        ends=("<|end_of_text|>",),
    ),
    "lfm3": replace(FAMILIES["qwen3.5"], published="LFM3"),
    "ministral3": replace(
        FAMILIES["mistral"],
        published="mistralai-Ministral-3-14B-Reasoning-2512",
        plain=("[THINK]", "[/THINK]"),
        reasons=True,
    ),
    "nemotron3": replace(FAMILIES["qwen3.5"], published="NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"),
}
"""These have the formats of others, so they are tested only with their real templates."""

if folder := os.environ.get("FORERUN_TEST_TEMPLATES"):
    FAMILIES = {
        name: replace(family, source=Path(folder, f"{family.published}.jinja").read_text(encoding="utf-8"))
        for name, family in (FAMILIES | _ONLY_PUBLISHED).items()
    }

EVERY_FAMILY = FAMILIES | {
    "qwen3.8": replace(FAMILIES["qwen3.5"], source=QWEN38),
    "gemma2": Family("hermes", GEMMA2, ""),
    "gemma3": Family("hermes", GEMMA3, ""),
}
"""With those that add rules for roles and efforts, but no format of calls."""
