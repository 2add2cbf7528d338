"""How an answer begins and where it may stop: efforts, continued messages and stop strings."""

import json
import re

import jsonschema
import pytest

from forerun import LLM, InputError, SamplingParams, StructuredOutputsParams
from forerun.chat.request import ChatRequest
from forerun.chat.template import ChatTemplate
from forerun.chat.turn import next_turn
from tests.chat.conversations import EFFORTS
from tests.chat.families import EVERY_FAMILY, QWEN38
from tests.chat.templates import say, tagged_tokenizer
from tests.chat.test_fronts import scripted_llm
from tests.tiny import write_tiny_model

ASK = say("user", "Go.")
TURNS = "{% for m in messages %}{{ m.content }}{% endfor %}"
PLACE = {
    "type": "object",
    "properties": {"rank": {"enum": [1, 12]}, "city": {"enum": ["New York", "Oslo"]}},
    "required": ["rank", "city"],
    "additionalProperties": False,
}


def turn_of(template, *messages, **options):
    return next_turn(template, ChatRequest.read([ASK, *messages], SamplingParams(), **options))


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        (QWEN38, "- low low medium xhigh xhigh xhigh"),
        ("Effort: {{ reasoning_effort }}.", "low low low medium high high high"),
        (
            "Effort: {{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}.",
            "low low low high high max max",
        ),
        (
            "{% set effort = reasoning_effort or 'none' %}"
            "{{ 'Effort: ' + effort if effort in ['none', 'high'] else raise_exception('No') }}.",
            "none high high high high high high",
        ),
    ],
    ids=["refuses others", "repeats any", "has a default", "on or off"],
)
def test_a_template_gets_the_nearest_effort_that_it_takes(tmp_path, source, shown):
    template = ChatTemplate(tagged_tokenizer(tmp_path), source=source + TURNS)
    prompts = [turn_of(template, reasoning_effort=effort).prompt.text for effort in EFFORTS]
    assert [(re.findall(r"Effort: (\w+)", prompt) or ["-"])[0] for prompt in prompts] == shown.split()


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize(
    ("name", "last", "ending", "stage"),
    [
        *(
            (name, say("assistant", "<think>\nFirst I"), "assistant\n<think>\nFirst I", "thoughts")
            for name in ("qwen3", "qwen3.5", "smollm3")
        ),
        ("qwen3.5", say("assistant", "", reasoning="First I"), "assistant\n<think>\nFirst I", "thoughts"),
        ("qwen3.5", say("assistant", "So ", reasoning="Hm"), "assistant\n<think>\nHm\n</think>\n\nSo ", "answer"),
        ("qwen3", say("assistant", "<think>Hm</think>\n"), "assistant\n<think>Hm</think>\n", "answer"),
        ("gemma4", say("assistant", "<|channel>thought\nI"), "model\n<|channel>thought\nI", "thoughts"),
        ("gpt-oss", say("assistant", "", reasoning="I"), "assistant<|channel|>analysis<|message|>I", "thoughts"),
        ("gpt-oss", say("assistant", "So"), "<|end|><|start|>assistant<|channel|>final<|message|>So", "answer"),
        ("gemma3", say("assistant", "New "), "assistant New ", "answer"),
    ],
)
def test_a_continued_message_ends_the_prompt_as_it_was_written(tmp_path, name, last, ending, stage, thinking):
    template = ChatTemplate(EVERY_FAMILY[name].tokenizer(tmp_path))
    options = {"continue_final_message": True, "chat_template_kwargs": {"enable_thinking": thinking}}
    prompt = turn_of(template, last, **options).prompt
    assert prompt.text.endswith(ending) and prompt.ends_in == stage
    assert prompt.tokens() == template.tokenizer.encode(prompt.text)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("thinker"), vocab_size=336, max_position_embeddings=2048)
    EVERY_FAMILY["qwen3.5"].add_tags(folder)
    with LLM(folder, chat_template=EVERY_FAMILY["qwen3.5"].source) as llm:
        yield llm


def continuations(llm, prefill, **constraint):
    params = SamplingParams(n=3, seed=0, temperature=1, max_tokens=80, **constraint)
    [output] = llm.chat([ASK, say("assistant", prefill)], params, continue_final_message=True, use_tqdm=False)
    assert all(sample.finish_reason == "stop" for sample in output.outputs)
    return [sample.content for sample in output.outputs]


@pytest.mark.parametrize("lead", ["", "<think>Hm</think>", "See [1]:\n```json\n"])
@pytest.mark.parametrize(
    "begun",
    ["{", '{"city": "', '{"city":"New ', '{\n  "city":', '{"ci', '{"rank": 1', '{"city": "Oslo", "rank": 12}'],
)
def test_a_prefill_and_its_continuation_join_to_one_value_of_the_schema(llm, lead, begun):
    if lead.startswith("See") and begun.endswith("}"):
        begun = begun[:-1]
    for text in continuations(llm, lead + begun, json_schema=PLACE):
        jsonschema.validate(json.loads(begun + text), PLACE)


def test_a_prefill_either_begins_a_choice_or_leads_up_to_it(llm):
    choice = StructuredOutputsParams(choice=["positive", "negative"])
    assert set(continuations(llm, "pos", structured_outputs=choice)) == {"itive"}
    assert set(continuations(llm, "It is ", structured_outputs=choice)) <= {"positive", "negative"}
    for text in continuations(llm, "Here it is: ", json_schema=PLACE):
        jsonschema.validate(json.loads(text), PLACE)


def test_open_thoughts_go_on_before_a_schema(llm):
    params = SamplingParams(seed=0, max_tokens=80, json_schema=PLACE, thinking_token_budget=4)
    [output] = llm.chat([ASK, say("assistant", "<think>\nFirst I")], params, continue_final_message=True)
    assert output.prompt.endswith("First I") and output.outputs[0].reasoning
    jsonschema.validate(json.loads(output.outputs[0].content), PLACE)


@pytest.mark.parametrize("prefill", ['{"town": "', '{"city": 7', "[1, "])
def test_a_prefill_that_no_value_of_the_schema_begins_with_is_refused(llm, prefill):
    with pytest.raises(InputError, match="cannot fit the schema"):
        continuations(llm, prefill, json_schema=PLACE)


@pytest.mark.parametrize("tags_are_tokens", [True, False])
@pytest.mark.parametrize(
    ("name", "written", "stop", "reasoning", "content"),
    [
        ("qwen3", "<think>Question: a</think>\n\nYes. Question: b", "Question:", "Question: a", "Yes. "),
        ("qwen3.5", "Question: a\n</think>\n\nYes.\nNo.", "\n", "Question: a\n", "Yes."),
        ("qwen3", "\n<think>a</think>b<c", "<", "a", "b"),
        ("qwen3", "Yes. <think>Question: a</think>", "Question:", "", "Yes. <think>"),
        ("qwen3", "<thin ice", "thin", "", "<"),
        ("qwen3", "<think>Question: a", "Question:", "Question: a", ""),
        ("gemma4", "Yes<|channel>thought\nNo<channel|>, No", "No", "No", "Yes, "),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>Oh a",
            "a",
            "a",
            "Oh ",
        ),
    ],
)
def test_stop_strings_apply_to_the_answer_and_not_to_the_thoughts(
    tmp_path, name, written, stop, reasoning, content, tags_are_tokens
):
    family, folder = EVERY_FAMILY[name], write_tiny_model(tmp_path, vocab_size=336)
    if tags_are_tokens or family.special:
        family.add_tags(folder)
    with scripted_llm(folder, written, chat_template=family.source) as llm:
        [output] = llm.chat([ASK], SamplingParams(stop=stop, max_tokens=200), reasoning_effort="high")
    assert (output.outputs[0].reasoning, output.outputs[0].content) == (reasoning, content)


@pytest.mark.weights
def test_a_real_model_finishes_a_prefill_that_ends_inside_one_of_its_tokens():
    schema = PLACE | {"properties": PLACE["properties"] | {"city": {"type": "string", "maxLength": 20}}}
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", speculative_model=None) as llm:
        for begun in '{"city": "', '{"city": "Zü', '{"cit', '{"city":"Oslo","':
            for text in continuations(llm, begun, json_schema=schema):
                jsonschema.validate(json.loads(begun + text), schema)
