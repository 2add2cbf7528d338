"""The assistant's next turn: what the engine is asked for, and how its answer is read."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from forerun.chat.answer import AnswerReader
from forerun.chat.conversation import Conversation, Json, Tool
from forerun.chat.formats import END_CALL
from forerun.chat.readers import Expected
from forerun.chat.request import ChatRequest, TurnOptions
from forerun.chat.template import ChatTemplate, Prompt
from forerun.chat.thoughts import EFFORT_BUDGETS, ThoughtFormat, ThoughtStyle
from forerun.chat.tools import arguments_schema, call_schema
from forerun.config import SamplingParams
from forerun.config.structured import Constraint
from forerun.errors import InputError
from forerun.framing import Framing, Thinking, Trigger
from forerun.text.tokenizer import Tokenizer

_BARE_CALL = '{"name": "'
_BEFORE_BARE_CALL = rb"\A\0(\s|;|" + END_CALL.encode() + b")*"


@dataclass(frozen=True)
class Turn:
    prompt: Prompt
    params: SamplingParams
    """With the schema of a forced call, and the tokens that end a call."""
    framing: Framing | None
    """For `Engine.prepare`."""
    new_reader: Callable[[], AnswerReader]
    """Each sample needs its own."""


def next_turn(template: ChatTemplate, request: ChatRequest) -> Turn:
    """The one way from a chat request to the engine, and back from its tokens to text, thoughts and calls."""
    options, params = request.options, request.params
    style, tokenizer = template.thought_style, template.tokenizer
    tools = _offered_tools(request.conversation.tools, options)
    conversation = replace(request.conversation, tools=tools, variables=_variables(style, request))
    if options.tool_choice == "auto" and params.constraint is not None and params.constraint.kind != "json":
        tools = ()  # A choice, a regex or a grammar leaves no room for a call.
    params = _with_calls(params, template, tools, options)
    held = params.constraint is not None

    prompt, thinking = _opened(template, template.render(conversation), request, held)
    if thinking and tools and not style.format.answer_head:
        # An agent can do nothing with a turn that ends inside its thoughts. Only gpt-oss makes calls there.
        thinking = replace(thinking, must_close=True)
    strict = not held and any(tool.strict for tool in tools)
    triggers = _triggers(template, tools) if strict else ()
    steered = thinking and (held or thinking.budget or thinking.must_close)
    framing = Framing(thinking, triggers) if triggers or steered else None

    form, tokens = template.call_format, tokenizer.added_token_ids
    forced = options.tool_choice == "required"
    expected = Expected(
        tools={tool.name: tool for tool in tools},
        calls=form,
        openers=() if held else form.openers(tokens),
        many_calls=options.parallel_tool_calls,
        only_calls=forced,
        eager=forced or options.streamed,
        thoughts=None if held and thinking is None and not style.format.answer_head else style.format,
        begins_in=_left_off(prompt, conversation, style.format),
    )
    if strict:  # Only what a grammar has held counts as a call.
        if form.before_arguments:
            expected = replace(expected, openers=(form.opener,), bare_openings=(), only_own_syntax=True)
        else:
            expected = replace(expected, bare_openings=tuple(f'{_BARE_CALL}{tool.name}"' for tool in tools))
    marks = (style.format.opener, style.format.closer, style.format.gap, END_CALL, form.closer, *form.other_tags)
    spelled = {*expected.openers, *(tag for mark in marks for tag in re.findall(r"[<\[][^<>\[\]]+[>\]]", mark))}
    tags = {tokens[tag]: tag for tag in spelled if tag in tokens}
    ids = {call.id for message in conversation.messages for call in message.calls if call.id}
    return Turn(prompt, params, framing, partial(AnswerReader, expected, tags, True, ids))


def _offered_tools(tools: Sequence[Tool], options: TurnOptions) -> Sequence[Tool]:
    """The tools that the model is shown, and may call."""
    if options.tool_choice == "none":
        return ()
    return [tool for tool in tools if options.allowed_tools is None or tool.name in options.allowed_tools]


def _variables(style: ThoughtStyle, request: ChatRequest) -> Json:
    options, defaults = request.options, request.options.default_variables
    is_asked = options.reasoning_effort is not None or options.thinking_token_budget is not None
    if not (options.thinks_unasked or is_asked) and not (off := style.variables("none")).keys() & defaults.keys():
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


def _opened(template: ChatTemplate, prompt: Prompt, request: ChatRequest, held: bool) -> tuple[Prompt, Thinking | None]:
    """The prompt, and the block of thoughts that may begin the answer. One that is not wanted is closed in advance."""
    style, tokens_of = template.thought_style, partial(_tokens_of, template.tokenizer)
    form, conversation, effort = style.format, request.conversation, request.options.reasoning_effort
    left_off = _left_off(prompt, conversation, form)
    budget = request.options.thinking_token_budget
    if budget is None and style.known and not style.reads_effort:
        budget = EFFORT_BUDGETS.get(effort)
    is_open = left_off == "thoughts"
    may_open = left_off == "opening" and conversation.add_generation_prompt and (style.known or budget)
    if not (is_open or may_open):
        return prompt, None

    ending = form.closer + form.gap + (form.answer_head if held else "")
    may_think = request.thinks_first or not held
    if effort == "none" or budget == 0 or not may_think:
        switched_off = effort == "none" and style.has_switch
        if is_open:
            return prompt.followed_by(ending), None
        if held or switched_off:
            return prompt.followed_by(form.answer_head if held else ""), None
        return prompt.followed_by(form.opener + ending), None
    if held and form.answer_head and not is_open:
        prompt, is_open = prompt.followed_by(form.opener), True
    opening, closing, gap = map(tokens_of, (form.opener, form.closer, ending.removeprefix(form.closer)))
    cutoff = (*tokens_of(form.last_space), *closing, *gap)
    return prompt, Thinking(is_open, form.opener.encode(), opening, form.closer.encode(), closing, gap, cutoff, budget)


def _left_off(
    prompt: Prompt, conversation: Conversation, form: ThoughtFormat
) -> Literal["opening", "thoughts", "answer"]:
    """A template, a continued message or `_opened` may have begun a block of thoughts, or closed one."""
    text = prompt.text.rstrip()
    if text.endswith(form.answer_head or form.closer):
        return "answer"
    if not conversation.continue_final_message:
        return "thoughts" if text.endswith(form.opener.rstrip()) else "opening"
    last = conversation.messages[-1]
    is_open = last.role == "assistant" and last.text.lstrip().startswith(form.opener) and form.closer not in last.text
    return "thoughts" if is_open else "answer"


def _triggers(template: ChatTemplate, tools: Sequence[Tool]) -> tuple[Trigger, ...]:
    """Once the model begins a call, a grammar holds it: a strict tool's arguments to their schema, others' to JSON."""
    form, tokens_of = template.call_format, partial(_tokens_of, template.tokenizer)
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
        triggers.append(Trigger(opener.encode(), call, dictated=tokens_of(form.padding)))
        # Ordinary tokens that spell the tag may run past its bracket, but not past the word before it.
        triggers.append(Trigger(opener[:-1].encode(), call, dictated=tokens_of(opener[-1] + form.padding)))
    alone = _held_to(call_schema(loose, form)) if form.listed else call
    for tool in tools:
        cue = _BARE_CALL + tool.name.rstrip("_.:-")
        triggers.append(Trigger(cue.encode(), alone, _BEFORE_BARE_CALL, begun=tokens_of(cue)))
    return tuple(triggers)


def _held_to(schema: Json) -> Constraint:
    return Constraint("json", schema)


def _tokens_of(tokenizer: Tokenizer, text: str) -> tuple[int, ...]:
    """As in the middle of an answer, where SentencePiece puts no space before it."""
    tokens = tokenizer.encode(text, add_special_tokens=False)
    if b"".join(map(tokenizer.token_bytes, tokens)) != text.encode():
        lead = len(tokenizer.encode("\n", add_special_tokens=False))
        tokens = tokenizer.encode("\n" + text, add_special_tokens=False)[lead:]
    return tuple(tokens)
