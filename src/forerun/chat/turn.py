"""The assistant's next turn: what the engine is asked for, and how its answer is read."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from forerun.chat.answer import AnswerReader
from forerun.chat.conversation import Json, Tool
from forerun.chat.formats import END_CALL
from forerun.chat.opening import continued, opened, thought_tags, tokens_of
from forerun.chat.readers import Expected
from forerun.chat.request import ChatRequest, TurnOptions
from forerun.chat.template import ChatTemplate, Prompt
from forerun.chat.thoughts import ThoughtStyle
from forerun.chat.tools import arguments_schema, call_schema
from forerun.config import SamplingParams
from forerun.config.structural_tags import StructuralTags, Trigger
from forerun.config.structured import Constraint
from forerun.errors import InputError

_BARE_CALL = '{"name": "'
_BEFORE_BARE_CALL = rb"\A\0(\s|;|" + END_CALL.encode() + b")*"


@dataclass(frozen=True)
class Turn:
    prompt: Prompt
    params: SamplingParams
    """With the schema of a forced call, and the tokens that end a call."""
    structural_tags: StructuralTags | None
    """For `Engine.prepare`."""
    new_reader: Callable[[], AnswerReader]
    """Each sample needs its own."""


def next_turn(template: ChatTemplate, request: ChatRequest) -> Turn:
    """The one way from a chat request to the engine, and back from its tokens to text, thoughts and calls."""
    options, params = request.options, request.params
    style, tokenizer = template.thought_style, template.tokenizer
    tools: Sequence[Tool] = request.offered_tools
    conversation = replace(request.conversation, tools=tools, variables=_variables(style, request))
    if options.tool_choice == "auto" and params.constraint is not None and params.constraint.kind != "json":
        tools = ()  # A choice, a regex or a grammar leaves no room for a call.
    params = _with_calls(params, template, tools, options)
    held = params.constraint is not None

    prompt, thinking = opened(template, template.render(conversation), request, held)
    chooses_its_end = params.ignore_eos or params.stop_token_ids
    if thinking and (tools or (style.known and not chooses_its_end)) and not style.format.answer_head:
        # A turn that ends inside its thoughts has no answer. Only gpt-oss makes calls there.
        thinking = replace(thinking, must_close=True)
    strict = not held and any(tool.strict for tool in tools)
    triggers = _triggers(template, tools) if strict else ()
    steered = thinking and (held or thinking.budget or thinking.must_close)
    params, begun = (params, None) if options.tool_choice == "required" else continued(tokenizer, prompt, params)
    may_think = not held or thinking is not None or bool(style.format.answer_head)
    unstoppable = thought_tags(style, prompt) if params.stop and may_think else None
    tags = StructuralTags(thinking if steered or triggers else None, triggers, begun, unstoppable)

    expected = _expected(template, tools, options, held)
    expected = replace(expected, thoughts=style.format if may_think else None, begins_in=prompt.ends_in)
    ids = {call.id for message in conversation.messages for call in message.calls if call.id}
    new_reader = partial(AnswerReader, expected, _tag_tokens(template, expected), ids)
    return Turn(prompt, params, None if tags == StructuralTags(None) else tags, new_reader)


def _expected(template: ChatTemplate, tools: Sequence[Tool], options: TurnOptions, held: bool) -> Expected:
    """The calls that the answer may hold. `held` says whether a constraint holds all of it."""
    form, forced = template.call_format, options.tool_choice == "required"
    expected = Expected(
        tools={tool.name: tool for tool in tools},
        calls=form,
        openers=() if held else form.openers(template.tokenizer.added_token_ids),
        bare_openers=(form.bare_opener,) if form.bare_opener and not held else (),
        many_calls=options.parallel_tool_calls,
        only_calls=forced,
        eager=forced or options.streamed,
        thoughts_anywhere=template.thought_style.special_tags,
    )
    if held or not any(tool.strict for tool in tools):
        return expected
    # Only what a grammar has held counts as a call of a strict tool.
    if form.before_arguments:
        return replace(expected, openers=(form.opener,), bare_openings=(), only_own_syntax=True)
    return replace(
        expected,
        bare_openings=tuple(f'{_BARE_CALL}{tool.name}"' for tool in tools),
        bare_openers=tuple(
            f"{each}{tool.name}>" for each in expected.bare_openers for tool in tools if not tool.strict
        ),
    )


def _tag_tokens(template: ChatTemplate, expected: Expected) -> dict[int, str]:
    """The added tokens that the formats of thoughts and calls use."""
    thoughts, form, tokens = template.thought_style.format, template.call_format, template.tokenizer.added_token_ids
    marks = (thoughts.opener, thoughts.closer, thoughts.gap, END_CALL, form.closer, *form.other_tags)
    tags = {*expected.openers, *(tag for mark in marks for tag in re.findall(r"[<\[][^<>\[\]]+[>\]]", mark))}
    return {tokens[tag]: tag for tag in tags if tag in tokens}


def _variables(style: ThoughtStyle, request: ChatRequest) -> Json:
    options, defaults = request.options, request.options.default_variables
    may_think = options.thinks_unasked or request.asks_for_thoughts
    if not may_think and not (off := style.variables("none")).keys() & defaults.keys():
        defaults = defaults | off
    return defaults | style.variables(options.reasoning_effort) | request.conversation.variables


def _with_calls(
    params: SamplingParams, template: ChatTemplate, tools: Sequence[Tool], options: TurnOptions
) -> SamplingParams:
    if not tools:
        return params
    form, tokens, constraint = template.call_format, template.tokenizer.added_token_ids, params.constraint
    if (ends := [tokens[tag] for tag in form.ends_of_turn if tag in tokens]) and not params.ignore_eos:
        params = replace(params, stop_token_ids=[*(params.stop_token_ids or ()), *ends])
    if constraint is not None and constraint.kind != "json":
        raise InputError("A choice, regex or grammar leaves no room for a call. Leave out tool_choice.")
    if options.tool_choice == "required":
        schema = call_schema(tools, form, many=options.parallel_tool_calls)
    elif constraint is not None:
        schema = call_schema(tools, form, or_answer=constraint.source)
    else:
        return params
    return replace(params, json_schema=schema, structured_outputs=None)


def _triggers(template: ChatTemplate, tools: Sequence[Tool]) -> tuple[Trigger, ...]:
    """Once the model begins a call, a grammar holds it: a strict tool's arguments to their schema, others' to JSON."""
    form, encode = template.call_format, partial(tokens_of, template.tokenizer)
    if form.before_arguments:
        pattern, tag = form.before_arguments
        return tuple(
            Trigger(
                tag.encode(), _held_to(arguments_schema(tool)), pattern.replace("NAME", re.escape(tool.name)).encode()
            )
            for tool in tools
            if tool.strict
        )
    loose = [each if each.strict else Tool({"name": each.name, "parameters": {"type": "object"}}) for each in tools]
    call = _held_to(call_schema(loose, form, many=form.listed))
    triggers = []
    for opener in form.openers(template.tokenizer.added_token_ids):
        triggers.append(Trigger(opener.encode(), call, forced=encode(form.padding)))
        # Ordinary tokens that spell the tag may run past its bracket, but not past the word before it.
        triggers.append(Trigger(opener[:-1].encode(), call, forced=encode(opener[-1] + form.padding)))
    alone = _held_to(call_schema(loose, form)) if form.listed else call
    for tool in tools:
        cue = _BARE_CALL + tool.name.rstrip("_.:-")
        triggers.append(Trigger(cue.encode(), alone, _BEFORE_BARE_CALL, begun=encode(cue)))
    return tuple(triggers)


def _held_to(schema: Json) -> Constraint:
    return Constraint("json", schema)
