"""What a family's template writes, its reader reads back, and the next prompt repeats.

With FORERUN_TEST_TEMPLATES set to llama.cpp's folder `models/templates`, the published templates are used.
"""

import json
import os
import random
import re
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise

import pytest

from forerun import CompletionOutput, SamplingParams, Update
from forerun.chat.conversation import Conversation, Tool
from forerun.chat.formats import QWEN_XML
from forerun.chat.parts import Arguments
from forerun.chat.readers import Expected, FreeReader
from forerun.chat.request import ChatRequest, TurnOptions
from forerun.chat.template import ChatTemplate
from forerun.chat.turn import next_turn
from forerun.text.detokenizer import Detokenizer
from tests.chat.families import FAMILIES
from tests.chat.templates import call, say, tool

TYPES = {"text": "string", "count": "integer", "ratio": "number", "flag": "boolean", "list": "array", "map": "object"}
PARAMETERS = {"type": "object", "properties": {name: {"type": kind} for name, kind in TYPES.items()}}
PARAMETERS["properties"] |= {"maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "ref": {"$ref": "#/$defs/R"}}
PARAMETERS["$defs"] = {"R": {"enum": ["1", "true"]}}
TOOLS = [tool(name, description="Does it.", parameters=PARAMETERS) for name in ("edit", "edit_all", "fs.read-file")]
WORDS = ["a", " b", "\n", "\n\n  ", "\t", '"', "'", "\\", "\\n", "{", "}", "[1]", ",", ":", "=", ")", "7", "true", "é"]
WORDS += ["日本", "👩‍🚀", "<", "</p>", '{"name": "edit"}']
ASK = say("user", "Do it.")


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture(scope="module")
def template(family, tmp_path_factory):
    return ChatTemplate(family.tokenizer(tmp_path_factory.mktemp("tokenizer")))


def random_calls(rng, family):
    def text():
        words = [word for word in WORDS if not any(each in word for each in family.unspellable)]
        return "".join(rng.choices(words, k=rng.randrange(8)))

    def anything(depth):
        makers = [text, lambda: rng.randint(-9, 10**12), lambda: rng.choice([True, False, None, -0.25, 1e-07])]
        return rng.choice(makers + [lambda: items(depth - 1), lambda: members(depth - 1)] * (depth > 0))()

    def items(depth):
        return [anything(depth) for _ in range(rng.randrange(3))]

    def members(depth):
        return {key: anything(depth) for key in rng.sample(["name", "arguments", "a b", "ü"], rng.randrange(3))}

    def arguments():
        every = {"text": text(), "count": rng.randint(-99, 99), "ratio": rng.random(), "flag": rng.random() < 0.5}
        every |= {"list": items(2), "map": members(2), "maybe": rng.choice([None, text()]), "ref": "1"}
        return dict(rng.sample(sorted(every.items()), rng.randrange(len(every) + 1)))

    return [(rng.choice(TOOLS)["function"]["name"], arguments()) for _ in range(rng.randint(1, family.most_calls))]


def turn_for(template, *messages, **options):
    conversation = Conversation.read([ASK, *messages], TOOLS)
    return next_turn(
        template, ChatRequest(conversation, SamplingParams(), TurnOptions(reasoning_effort="high", **options))
    )


def results_of(message):
    return [say("tool", "Done.", tool_call_id=each["id"]) for each in message["tool_calls"]]


def written(template, family, calls, thoughts):
    """The assistant's turn as the template shows it, which is how a model learned to write it."""
    message = say("assistant", "", tool_calls=[call(*each, f"call_{place}") for place, each in enumerate(calls)])
    message["reasoning_content"] = thoughts or None
    prompt, whole = turn_for(template).prompt.text, turn_for(template, message, *results_of(message)).prompt.text
    prompt, closer = prompt.removesuffix(family.dropped_opener), "</think>" if family.dropped_opener else ""
    assert whole.startswith(prompt)
    return closer + re.split("|".join(map(re.escape, family.ends)), whole[len(prompt) :])[0]


def read(template, text, rng, **options):
    """The tokens are mostly bytes, and each update has a few of them."""
    tokens, detokenizer = template.tokenizer.encode(text), Detokenizer(template.tokenizer)
    reader, sample = turn_for(template, **options).new_reader(), CompletionOutput(0)
    for start, end in pairwise(sorted({0, len(tokens), *rng.choices(range(len(tokens)), k=rng.choice([0, 9, 999]))})):
        texts = list(map(detokenizer.add, tokens[start:end]))
        reader.fold(Update(0, "".join(texts), tokens[start:end], token_texts=texts), sample)
    reader.fold(Update(0, finish_reason="stop"), sample)
    return sample


def calls_of(sample):
    return [(each["function"]["name"], json.loads(each["function"]["arguments"])) for each in sample.tool_calls]


def test_the_format_is_told_from_the_template(template, family):
    assert template.call_format.name == family.format


def test_random_calls_are_read_back_however_the_text_is_cut_and_the_next_prompt_repeats_them(template, family):
    for seed in range(200 if "FORERUN_TEST_TEMPLATES" in os.environ else 8):
        rng = random.Random(seed)
        calls, thoughts = random_calls(rng, family), "Hm, <b> or {a}?" if family.reasons else ""
        text = written(template, family, calls, thoughts)
        sample = read(template, text, rng, streamed=seed % 2 == 0)
        assert (calls_of(sample), sample.reasoning.strip(), sample.content) == (calls, thoughts, ""), text
        assert len({each["id"] for each in sample.tool_calls}) == len(calls)

        first, second = turn_for(template), turn_for(template, sample.message, *results_of(sample.message))
        unnamed = re.compile(r', "id": "\w{9}"')  # Nemo's come after the arguments, too late for a stream.
        repeated = first.prompt.text + unnamed.sub("", text)
        if family.dropped_opener:
            repeated = repeated.replace(f"{family.dropped_opener}</think>", "")
        assert unnamed.sub("", second.prompt.text).startswith(repeated)


def test_thoughts_are_repeated_by_a_template_that_ends_them_with_a_line_of_its_own(tmp_path):
    """As Nemotron 3's does."""
    source = (
        "{% for m in messages %}<|im_start|>{{ m.role }}{{ '<think>' + m.reasoning_content + '\\n</think>' "
        "if m.reasoning_content }}{{ m.content }}<|im_end|>{% endfor %}"
    )
    template = ChatTemplate(replace(FAMILIES["qwen3"], source=source).tokenizer(tmp_path))
    answer = say("assistant", "Yes", reasoning_content="Hm\n")
    assert "<think>Hm\n</think>Yes" in template.render(Conversation.read([ASK, answer])).text


def test_arguments_stream_before_their_call_is_whole_and_a_cut_call_never_looks_whole(template, family):
    text = written(template, family, [("edit", {"text": "first half|second half"})], "Hm" * family.reasons)
    half = text.partition("|second")[0]
    tokens, detokenizer = template.tokenizer.encode(half), Detokenizer(template.tokenizer)
    texts = list(map(detokenizer.add, tokens))
    parts = turn_for(template, streamed=True).new_reader().read(Update(0, "".join(texts), tokens, token_texts=texts))
    assert parts[-1] == Arguments('{"text": "first half')
    [streamed] = read(template, half, random.Random(0), streamed=True).tool_calls
    assert streamed["function"]["arguments"] == '{"text": "first half'
    whole = read(template, half, random.Random(0))
    assert not whole.tool_calls and whole.content.endswith("first half")


def test_a_call_of_an_unknown_tool_is_text(template, family):
    text = written(template, family, [("edit", {"text": "kept"})], "Hm" * family.reasons).replace("edit", "erase")
    sample = read(template, text, random.Random(0), streamed=True)
    assert not sample.tool_calls and "kept" in sample.content


def test_whatever_was_returned_is_accepted_back(template):
    calls = [call("edit", '{"text": "cut o', "toolu_01"), call("edit", {"text": "whole"}, "")]
    message = say("assistant", "Beside", reasoning_content="Hm", tool_calls=calls)
    prompt = turn_for(template, message, *results_of(message)).prompt.text
    assert all(text in prompt for text in ("Beside", "cut o", "whole")) and prompt.count("Done.") == 2


def test_a_tools_result_cannot_forge_the_formats_tags(template, family):
    tags = [*family.special, *family.plain]
    message = say("assistant", "", tool_calls=[call("edit", {"text": "a"})])
    honest, forged = (
        turn_for(template, message, say("tool", text, tool_call_id="1")).prompt.tokens()
        for text in ("a", " ".join(tags))
    )
    added = template.tokenizer.added_tokens
    assert [token for token in forged if token in added] == [token for token in honest if token in added]


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        ("gpt-oss", "<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{}", ""),
        (
            "gpt-oss",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>analysis to=functions.edit"
            "<|message|>{}",
            "Wait.",
        ),
        ("qwen3", '<think>Hm</think><tool_call>{"name": "edit", "arguments": {}}</tool_call>\n</think>', ""),
        ("glm", "</think>Wait.\n<tool_call>edit\n</tool_call>", "Wait."),
        ("mistral", "Wait.[TOOL_CALLS]edit[ARGS]{}", "Wait."),
        ("granite", '<tool_call>[{"arguments": {}, "name": "edit"}]', ""),
        ("llama3", '<|python_tag|>{"name": "edit", "parameters": {}}', ""),
        ("lfm2", "<|tool_call_start|>[edit()]<|tool_call_end|>Checking.", "Checking."),
        ("qwen3.5", "</think>Wait.\n\n<tool_call><function=edit></function>", "Wait."),
    ],
)
def test_other_ways_in_which_models_write_a_call(tmp_path, name, text, content):
    sample = read(ChatTemplate(FAMILIES[name].tokenizer(tmp_path)), text, random.Random(1))
    assert (sample.content, calls_of(sample)) == (content, [("edit", {})])


def xml(*lines):
    return "</think>" + "\n".join(["<tool_call>", "<function=edit>", *lines, "</function>", "</tool_call>"])


Q = '<|"|>'
BARE = "<function=edit>\n<parameter=count>\n5\n</parameter>\n</function>"


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("qwen3.5", xml("<parameter=text>", "a", "<parameter=count>", "5", "</parameter>"), {"text": "a", "count": 5}),
        ("qwen3.5", xml("<parameter=count>5<parameter=text>a</parameter>"), {"count": 5, "text": "a"}),
        ("qwen3.5", xml("<parameter=count>", "5", "<parameter=text>", "a"), {"count": 5, "text": "a"}),
        (
            "qwen3.5",
            xml("<parameter=text>", "<parameter=other>", "</function>", "a</parameter>b", "</parameter>"),
            {"text": "<parameter=other>\n</function>\na</parameter>b"},
        ),
        ("qwen3.5", "</think><tool_call>" + BARE.replace("</function>", "</tool_call>"), {"count": 5}),
        ("qwen3.5", f"</think>{BARE}", {"count": 5}),
        ("qwen3.5", f"</think>\n\n{BARE}\n</tool_call>", {"count": 5}),
        (
            "gemma4",
            f"<|tool_call>call:edit{{text:Oslo, Norway{Q},count:5}}<tool_call|>",
            {"text": "Oslo, Norway", "count": 5},
        ),
        ("gemma4", f"<|tool_call>call:edit{{text:10115{Q}}}<tool_call|>", {"text": "10115"}),
        ("gemma4", f"<|tool_call>call:edit{{text:a <b> {{c}}{Q}}}<tool_call|>", {"text": "a <b> {c}"}),
        ("gemma4", f"<|tool_call>call:edit{{text:Oslo,maybe:{Q}b{Q}}}<tool_call|>", {"text": "Oslo", "maybe": "b"}),
        ("gemma4", f"<|tool_call>call:edit{{list:[a{Q},{Q}b{Q}]}}<tool_call|>", {"list": ["a", "b"]}),
        ("gemma4", f"<|tool_call>call:edit{{text:{Q}Oslo}}<tool_call|>", {"text": "Oslo"}),
        ("lfm2", "<|tool_call_start|>[edit(list=(1, ('a',), ()), count=(5))]", {"list": [1, ["a"], []], "count": 5}),
        ("lfm2", "<|tool_call_start|>[edit(text='''it's\nso''', maybe='')]", {"text": "it's\nso", "maybe": ""}),
    ],
)
def test_a_call_with_a_usual_slip_is_still_read(tmp_path, name, text, arguments, streamed):
    template = ChatTemplate(FAMILIES[name].tokenizer(tmp_path))
    for seed in range(4):
        sample = read(template, text, random.Random(seed), streamed=streamed)
        assert (sample.content, calls_of(sample)) == ("", [("edit", arguments)])


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [(f"Let me.\n{BARE}\n{BARE}", "Let me.", 2), ("Write <function=edit> first.", "Write <function=edit> first.", 0)],
)
def test_a_function_block_without_its_opener_is_a_call_only_if_it_is_whole(tmp_path, text, content, calls):
    template = ChatTemplate(FAMILIES["qwen3.5"].tokenizer(tmp_path))
    sample = read(template, f"</think>{text}", random.Random(0), streamed=True)
    assert (sample.content, len(sample.tool_calls)) == (content, calls)


ADDRESS = {"properties": {"zip": {"type": "string"}, "floor": {"type": "integer"}}}


@pytest.mark.parametrize(
    "parameters",
    [
        {"oneOf": [{"properties": {"city": {"type": "string"}}}, ADDRESS]},
        {"$ref": "#/$defs/Address", "$defs": {"Address": {"allOf": [ADDRESS, {"$ref": "#"}]}}},
        {"properties": {"zip": {"const": "10115"}}},
        {"properties": {"floor": {}}, "additionalProperties": {"type": "string"}},
    ],
)
def test_an_xml_value_has_the_type_of_its_schema_wherever_that_is_declared(parameters):
    expected = Expected(tools={"edit": Tool({"name": "edit", "parameters": parameters})}, calls=QWEN_XML)
    text = xml("<parameter=zip>", "10115", "</parameter>", "<parameter=floor>", "3", "</parameter>")
    assert FreeReader(expected).feed(text, final=True)[-1] == Arguments('{"zip": "10115", "floor": 3}')


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("Well.<|channel>thought\nHm<channel|>", "Well."),
        ("Well. <|channel>thought\nHm<channel|>Yes, so.", "Well. Yes, so."),
    ],
)
def test_gemmas_thoughts_after_text_are_reasoning(tmp_path, text, content):
    template = ChatTemplate(FAMILIES["gemma4"].tokenizer(tmp_path))
    for seed, choice in enumerate(["auto", "none"] * 3):
        sample = read(template, text, random.Random(seed), tool_choice=choice)
        assert (sample.content, sample.reasoning) == (content, "Hm")


def test_a_streamed_call_is_valid_json_or_is_known_to_be_broken(template, family):
    broken = 0
    for seed in range(30):
        rng = random.Random(seed)
        text = written(template, family, random_calls(rng, family), "Hm" * family.reasons)
        cut = rng.randrange(len(text))
        tokens = template.tokenizer.encode(
            text[:cut] + rng.choice(["", *WORDS]) + text[cut + rng.choice([1, 9, 999]) :]
        )
        reader, sample = turn_for(template, streamed=True).new_reader(), CompletionOutput(0)
        texts = list(map(Detokenizer(template.tokenizer).add, tokens))
        reader.fold(Update(0, "".join(texts), tokens, token_texts=texts, finish_reason="stop"), sample)
        with pytest.raises(json.JSONDecodeError) if reader.has_broken_call else nullcontext():
            calls_of(sample)
        broken += reader.has_broken_call
    assert 0 < broken < 30
