"""How an answer begins: with thoughts or without, and under a constraint perhaps in the middle of a value."""

from dataclasses import replace
from functools import partial

from forerun.chat.prefill import begun_json, with_keys_first
from forerun.chat.request import ChatRequest
from forerun.chat.template import ChatTemplate, Prompt
from forerun.chat.thoughts import EFFORT_BUDGETS, ThoughtStyle
from forerun.config import SamplingParams
from forerun.config.structural_tags import Begun, Thinking, ThoughtTags
from forerun.text.tokenizer import Tokenizer


def opened(template: ChatTemplate, prompt: Prompt, request: ChatRequest, held: bool) -> tuple[Prompt, Thinking | None]:
    """The prompt, and the block of thoughts that may begin the answer. One that is not wanted is closed in advance.

    `held` says whether a constraint holds the answer.
    """
    style, encode = template.thought_style, partial(tokens_of, template.tokenizer)
    form, conversation, effort = style.format, request.conversation, request.options.reasoning_effort
    budget = request.options.thinking_token_budget
    if budget is None and style.known and not style.reads_effort:
        budget = EFFORT_BUDGETS.get(effort)
    is_open = prompt.ends_in == "thoughts"
    may_open = prompt.ends_in == "opening" and conversation.add_generation_prompt and (style.known or budget)
    if not (is_open or may_open):
        return prompt, None

    answer_head = form.answer_head if held else ""
    ending = form.closer + form.gap + answer_head
    closed = partial(prompt.followed_by, ends_in="opening" if form.answer_head and not held else "answer")
    may_think = request.thinks_first or conversation.continue_final_message or not held
    if effort == "none" or budget == 0 or not may_think:
        if is_open:
            return closed(ending), None
        if held or (effort == "none" and style.has_switch):
            return (closed(answer_head) if answer_head else prompt), None
        return closed(form.opener + ending), None
    if answer_head and not is_open:
        prompt, is_open = prompt.followed_by(form.opener, ends_in="thoughts"), True
    opening, closing, gap = map(encode, (form.opener, form.closer, ending.removeprefix(form.closer)))
    cutoff = (*encode(form.last_space), *closing, *gap)
    tags = form.opener.encode(), opening, form.closer.encode(), closing
    return prompt, Thinking(is_open, *tags, gap, cutoff, budget, anywhere=style.special_tags)


def continued(tokenizer: Tokenizer, prompt: Prompt, params: SamplingParams) -> tuple[SamplingParams, Begun | None]:
    """What the prompt has written of the value that the constraint holds, and settings that let the model finish it."""
    constraint = params.constraint
    if constraint is None or not prompt.prefill.strip():
        return params, None
    if constraint.kind != "json" or (begun := begun_json(prompt.prefill)) is None:
        return params, Begun(tokens_of(tokenizer, prompt.prefill), must_fit=False)
    params = replace(params, json_schema=with_keys_first(constraint.source, begun), structured_outputs=None)
    return params, Begun(tokens_of(tokenizer, begun), must_fit=True)


def thought_tags(style: ThoughtStyle, prompt: Prompt) -> ThoughtTags:
    """Where stop strings do not apply. For gpt-oss that is all before its answer: thoughts, headers and calls."""
    form = style.format
    is_open = prompt.ends_in != "answer" if form.answer_head else prompt.ends_in == "thoughts"
    expected = style.known and prompt.ends_in == "opening"
    return ThoughtTags(form.opener, form.answer_head or form.closer, is_open, expected, anywhere=style.special_tags)


def tokens_of(tokenizer: Tokenizer, text: str) -> tuple[int, ...]:
    """As in the middle of an answer, where SentencePiece puts no space before it."""
    tokens = tokenizer.encode(text, add_special_tokens=False)
    if b"".join(map(tokenizer.token_bytes, tokens)) != text.encode():
        lead = len(tokenizer.encode("\n", add_special_tokens=False))
        tokens = tokenizer.encode("\n" + text, add_special_tokens=False)[lead:]
    return tuple(tokens)
