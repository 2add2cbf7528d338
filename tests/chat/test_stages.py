"""Thoughts, budgets and strict calls, on a real engine. A random model is steered with biases."""

import json

import jsonschema
import numpy as np
import pytest

from forerun import LLM, CompletionOutput, InputError, SamplingParams, Update
from forerun.chat.request import ChatRequest
from forerun.chat.template import ChatTemplate
from forerun.chat.turn import next_turn
from forerun.sampling.grammar import GrammarCompiler
from forerun.sampling.stages import start_grammar
from forerun.step import Admission
from forerun.text.detokenizer import Detokenizer
from tests.chat.families import FAMILIES
from tests.chat.templates import say, tool
from tests.scripted import Answers, RandomTrees, llm_with
from tests.tiny import EOS, write_tiny_model

ASK = [say("user", "Go.")]
COLOUR = {"type": "object", "properties": {"colour": {"enum": ["red", "green"]}}, "required": ["colour"]}
COLOUR["additionalProperties"] = False
PAINT = tool("paint", parameters=COLOUR, strict=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("thinker"), vocab_size=336, max_position_embeddings=2048)
    FAMILIES["qwen3"].add_tags(folder)
    return folder


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, chat_template=FAMILIES["qwen3"].source, speculative_model=None) as llm:
        yield llm


def steered(llm, biases, **settings):
    ids = llm.engine.tokenizer.added_token_ids
    biases = dict.fromkeys(ids, -100) | biases
    return SamplingParams(seed=1, logit_bias={ids[tag]: bias for tag, bias in biases.items()}, **settings)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_a_schema_and_a_forced_call_apply_after_thoughts_that_a_budget_ends(llm, name):
    options = {"chat_template": FAMILIES[name].source, "thinking_token_budget": 6}
    params = steered(llm, {"<think>": 100, "<|im_end|>": 90}, max_tokens=90)
    [sample] = llm.chat(
        ASK, steered(llm, {"<think>": 100, "<|im_end|>": 90}, json_schema=COLOUR, max_tokens=60), **options
    )[0].outputs
    assert sample.reasoning == "<think>" * 6 + "\n" and sample.finish_reason == "stop"
    assert sample.text.endswith("</think>\n\n" + sample.content)
    jsonschema.validate(json.loads(sample.content), COLOUR)

    [sample] = llm.chat(ASK, params, tools=[PAINT], tool_choice=PAINT, **options)[0].outputs
    assert sample.reasoning and not sample.content
    jsonschema.validate(json.loads(sample.tool_calls[0]["function"]["arguments"]), COLOUR)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_unless_thoughts_are_asked_for_a_schemas_text_is_all_json_and_outside_any_block(llm, name):
    params = steered(llm, {"<think>": 100}, json_schema=COLOUR, max_tokens=60)
    params.logit_bias[EOS] = 0
    [output] = llm.chat(ASK, params, chat_template=FAMILIES[name].source)
    jsonschema.validate(json.loads(output.outputs[0].text), COLOUR)
    assert output.prompt.count("<think>") == output.prompt.count("</think>")


def test_a_model_cannot_end_its_turn_inside_its_thoughts(llm):
    params = steered(llm, {"<|im_end|>": 100, "</think>": 90}, max_tokens=5)
    options = {"chat_template": FAMILIES["qwen3.5"].source, "reasoning_effort": "high"}
    for tools in None, [PAINT]:
        [sample] = llm.chat(ASK, params, tools=tools, **options)[0].outputs
        assert (sample.text, sample.finish_reason) == ("</think>", "stop")


def test_a_requests_own_stop_token_may_end_its_thoughts(llm):
    closer = llm.engine.tokenizer.added_token_ids["</think>"]
    params = steered(llm, {"</think>": 100}, max_tokens=5, stop_token_ids=[closer])
    [sample] = llm.chat(ASK, params, chat_template=FAMILIES["qwen3.5"].source, reasoning_effort="high")[0].outputs
    assert (list(sample.token_ids), sample.finish_reason) == ([closer], "stop")


def test_an_effort_reaches_the_template_or_becomes_a_budget(llm):
    params = steered(llm, {"<think>": 100}, max_tokens=140)
    assert llm.chat(ASK, params, reasoning_effort="minimal")[0].outputs[0].reasoning.count("<think>") == 128
    assert llm.chat(ASK, params, reasoning_effort="high")[0].outputs[0].reasoning == "<think>" * 139
    params.max_tokens = 1
    assert llm.chat(ASK, params, reasoning_effort="none")[0].prompt.endswith("assistant\n<think>\n\n</think>\n\n")
    always = "{{ messages[-1].content }}<think>{{ '\n' }}"
    for off in {"reasoning_effort": "none"}, {"thinking_token_budget": 0}:
        assert llm.chat(ASK, params, chat_template=always, **off)[0].prompt == "Go.<think>\n</think>\n\n"
    reads = "{{ reasoning_effort }}" + always
    assert llm.chat(ASK, params, chat_template=reads, reasoning_effort="xhigh")[0].prompt.startswith("highGo.")


@pytest.mark.parametrize(
    "wrong",
    [{"reasoning_effort": "some"}, {"thinking_token_budget": -1}, {"tool_choice": "any"}, {"tool_choice": PAINT}],
)
def test_a_wrong_option_is_refused_by_name(llm, wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        llm.chat(ASK, **wrong)


def test_the_sampling_settings_budget_holds_in_a_chat_and_is_refused_with_a_raw_prompt(llm):
    params = steered(llm, {"<think>": 100}, max_tokens=8, thinking_token_budget=3)
    for argument, spent in (None, 3), (5, 3), (2, 2):
        assert (
            llm.chat(ASK, params, thinking_token_budget=argument)[0].outputs[0].reasoning.rstrip() == "<think>" * spent
        )
    with pytest.raises(InputError, match="thinking_token_budget"):
        llm.generate("Go.", params)


def test_guesses_change_no_text_in_any_stage(llm, model):
    params = [steered(llm, {"<think>": 8, "</think>": 5, "<tool_call>": 8}, max_tokens=120) for _ in range(6)]
    for seed, each in enumerate(params):
        each.seed, each.json_schema = seed, COLOUR if seed % 2 else None
        each.logit_bias[EOS] = 0
    options = {"tools": [PAINT], "tool_choice": "auto", "thinking_token_budget": 5, "use_tqdm": False}
    conversations = [[say("user", str(seed))] for seed in range(len(params))]
    expected = llm.chat(conversations, params, **options)
    samples = [output.outputs[0] for output in expected]
    assert any(sample.reasoning and sample.tool_calls for sample in samples)
    policy = RandomTrees(Answers(expected, params), seed=0)
    with llm_with(policy, model, chat_template=FAMILIES["qwen3"].source) as guessing:
        outputs = guessing.chat(conversations, params, **options)
    assert [output.outputs[0].token_ids for output in outputs] == [sample.token_ids for sample in samples]
    assert sum(output.speculation.accepted for output in outputs) > 50


BEGINNINGS = {
    "qwen3": "<think><tool_call>?</think>Sure.<tool_call>",
    "qwen3.5": "</think><tool_call>",
    "llama3": '{"name": "paint',
    "smollm3": '<think>Hm</think>\n{"name": "paint',
    "granite": "<|tool_call|>",
    "lfm2": "<|tool_call_start|>",
    "nemo": "[TOOL_CALLS]",
    "mistral": "[TOOL_CALLS]paint[CALL_ID]abcdefghi[ARGS]",
    "gemma4": "<|tool_call>",
    "gpt-oss": "<|channel|>commentary to=functions.paint <|constrain|>json<|message|>",
}


def write_at_random(template, turn, beginning, rng):
    """What a model that begins so, and then takes any token that is allowed, writes until it is free again."""
    tokenizer, size = template.tokenizer, len(template.tokenizer.hf)
    admission = Admission(0, [], 0, 999, turn.params, 0, 0, frozenset([EOS]), structural_tags=turn.structural_tags)
    grammar, tokens = start_grammar(GrammarCompiler(tokenizer, size), admission), tokenizer.encode(beginning)
    for token in tokens:
        assert grammar.allowed() is None or grammar.allowed()[token]
        grammar.advance(token)
    while (allowed := grammar.allowed()) is not None and not allowed[EOS]:
        tokens.append(int(rng.choice(np.flatnonzero(allowed))))
        grammar.advance(tokens[-1])
    reader, sample = turn.new_reader(), CompletionOutput(0)
    texts = list(map(Detokenizer(tokenizer).add, tokens))
    reader.fold(Update(0, "".join(texts), tokens, token_texts=texts, finish_reason="stop"), sample)
    return sample, reader


@pytest.mark.parametrize("name", BEGINNINGS)
def test_a_strict_call_that_the_model_chose_to_begin_fits_its_schema(tmp_path, name):
    template = ChatTemplate(FAMILIES[name].tokenizer(tmp_path))
    turn = next_turn(template, ChatRequest.read(ASK, SamplingParams(), tools=[PAINT]))
    sample, _ = write_at_random(template, turn, BEGINNINGS[name], np.random.default_rng(0))
    assert sample.tool_calls and sample.content in ("", "Sure.")
    for each in sample.tool_calls:
        jsonschema.validate(json.loads(each["function"]["arguments"]), COLOUR)


def test_a_block_of_thoughts_after_text_has_the_budget_too(tmp_path):
    template = ChatTemplate(FAMILIES["gemma4"].tokenizer(tmp_path))
    request = ChatRequest.read(ASK, SamplingParams(), reasoning_effort="high", thinking_token_budget=2)
    turn = next_turn(template, request)
    sample, _ = write_at_random(template, turn, "Well.<|channel>thought\n12", np.random.default_rng(0))
    assert (sample.content, sample.reasoning) == ("Well.", "12\n")


def test_beside_a_strict_tool_a_function_block_without_its_opener_calls_only_the_others(tmp_path):
    template = ChatTemplate(FAMILIES["qwen3.5"].tokenizer(tmp_path))
    turn = next_turn(template, ChatRequest.read(ASK, SamplingParams(), tools=[PAINT, tool("wash")]))
    text = "</think><function=paint></function><function=wash></function>"
    sample, _ = write_at_random(template, turn, text, np.random.default_rng(0))
    assert sample.content == "<function=paint></function>"
    assert [each["function"]["name"] for each in sample.tool_calls] == ["wash"]


def test_under_strict_what_no_grammar_held_is_no_call(tmp_path):
    template = ChatTemplate(FAMILIES["qwen3"].tokenizer(tmp_path))
    turn = next_turn(template, ChatRequest.read(ASK, SamplingParams(), tools=[PAINT]))
    for text in '{"arguments": {"colour": 7}, "name": "paint"}', '{"name": "Bob"}':
        sample, _ = write_at_random(template, turn, text, np.random.default_rng(0))
        assert (sample.content, sample.tool_calls) == (text, [])


@pytest.mark.parametrize(
    ("name", "beginning"),
    [("gpt-oss", "Hm<|end|>"), ("gemma4", "<|channel>thought\nHm<channel|>"), ("lfm2.5", "<think>Hm</think>")],
)
@pytest.mark.parametrize("choice", ["none", "required"])
def test_other_formats_of_thoughts_come_before_a_constraint(tmp_path, name, beginning, choice):
    template = ChatTemplate(FAMILIES[name].tokenizer(tmp_path))
    options = {"reasoning_effort": "high", "tool_choice": choice, "parallel_tool_calls": False}
    turn = next_turn(template, ChatRequest.read(ASK, SamplingParams(json_schema=COLOUR), tools=[PAINT], **options))
    sample, reader = write_at_random(template, turn, beginning, np.random.default_rng(0))
    answer = sample.content if choice == "none" else sample.tool_calls[0]["function"]["arguments"]
    jsonschema.validate(json.loads(answer), COLOUR)
    assert (sample.reasoning, reader.reasoning_tokens) == ("Hm", len(template.tokenizer.encode(beginning)))
