import json
import shutil

import numpy as np
import pytest
import tokenizers

from forerun.config.structured import Constraint
from forerun.errors import GenerationError, InputError
from forerun.sampling.grammar import MAX_SCHEMA_BYTES, GrammarCompiler
from forerun.text.tokenizer import Tokenizer

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "tags": {"type": "array", "items": {"enum": ["red", "green"]}, "maxItems": 3},
        "adult": {"type": "boolean"},
    },
    "required": ["name", "tags", "adult"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def tokenizer(tiny_target):
    return Tokenizer(tiny_target)


@pytest.fixture(scope="module")
def stop(tokenizer):
    return tokenizer.hf.eos_token_id


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer, len(tokenizer.hf) + 5)


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("seed", range(5))
def test_any_walk_gives_valid_json_and_guesses_leave_no_trace(compiler, tokenizer, stop, seed):
    random = np.random.default_rng(seed)
    plain, probed = (compiler.compile(Constraint("json", PERSON)).start(frozenset({stop})) for _ in range(2))
    tokens, masks = [], []
    while stop not in tokens:
        masks.append(plain.allowed())
        tokens.append(int(random.choice(np.flatnonzero(masks[-1]))))
        plain.advance(tokens[-1])
    assert np.flatnonzero(masks[-1]).tolist() == [stop]
    person = json.loads(tokenizer.decode(tokens))
    assert list(person) == ["name", "tags", "adult"]
    assert len(person["name"]) <= 6 and set(person["tags"]) <= {"red", "green"}

    for at, token in enumerate(tokens):
        probed.forced(random.integers(len(masks[0]), size=2).tolist())
        for end in range(at, min(at + 4, len(tokens))):
            assert np.array_equal(probed.allowed_after(tokens[at:end]), masks[end])
            forced = probed.forced(tokens[at:end])
            assert forced == tokens[end : end + len(forced)]
        assert np.array_equal(probed.allowed(), masks[at])
        probed.advance(token)


def test_keys_and_punctuation_are_forced(compiler, tokenizer, stop):
    grammar = compiler.compile(Constraint("json", PERSON)).start(frozenset({stop}))
    assert tokenizer.decode(grammar.forced([])).startswith('{"name":')
    assert tokenizer.decode(grammar.forced(encode(tokenizer, '{"name": "Al",'))).startswith(' "tags":')


def test_a_path_that_breaks_the_grammar_has_no_continuation(compiler, tokenizer, stop):
    grammar = compiler.compile(Constraint("json", PERSON)).start(frozenset({stop}))
    for path in encode(tokenizer, "{x"), [stop], [10**6]:
        assert grammar.forced(path) == []
        assert grammar.allowed_after(path) is None
    with pytest.raises(GenerationError, match="could not be followed"):
        grammar.advance(encode(tokenizer, "x")[0])


def test_a_bare_number_may_stop_or_grow(compiler, tokenizer, stop):
    grammar = compiler.compile(Constraint("json", {"type": "integer"})).start(frozenset({stop}))
    (seven,) = encode(tokenizer, "7")
    assert not grammar.allowed()[stop]
    grammar.advance(seven)
    assert grammar.allowed()[[stop, seven]].all()


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "banana"}, "banana"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "cannot be enforced"),
        ({"type": "string", "pattern": "a(?!b)"}, "pattern.*look-around"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [{"enum": [1, 2]}, {"const": 2.0}]}, "oneOf"),
        ({"oneOf": [{"properties": {"k": {"const": 1}}}, {"type": "string"}]}, "oneOf"),
        ({"propertyNames": {"pattern": "^a"}, "required": ["b"]}, "propertyNames"),
        ({"not": {"type": "string"}}, "not"),
        ({"const": 2**60 + 1}, "1152921504606846977"),
        ({"type": "integer", "minimum": 1e30}, "minimum"),
        ({"type": "array", "items": {"const": 1}, "minItems": 10**9}, "limit"),
        ({"type": "string", "pattern": "^(ab{1000}|c){1000}$"}, "limit"),
        ({"const": float("nan")}, "not JSON"),
        ({"const": "\ud800"}, "not JSON"),
        ({"description": "x" * MAX_SCHEMA_BYTES}, "limit"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(compiler, schema, cause):
    with pytest.raises(InputError, match=cause):
        compiler.compile(Constraint("json", schema))


@pytest.mark.parametrize(("links", "depth"), [(1700, 1), (115, 50)])
def test_the_longest_chains_of_references_do_not_overflow_the_stack(compiler, tokenizer, stop, links, depth):
    parts = {f"{links:x}": {"type": "null"}}
    for link in range(links):
        part = {"$ref": f"#/d/{link + 1:x}"}
        for _ in range(depth):
            part = {"items": part}
        parts[f"{link:x}"] = part
    schema = {"$ref": "#/d/0", "d": parts}
    assert compiler.compile(Constraint("json", schema)).start(frozenset({stop})).allowed()[encode(tokenizer, "[")[0]]


def test_samples_that_share_a_schema_move_apart(compiler, tokenizer, stop):
    compiled = compiler.compile(Constraint("json", PERSON))
    first = compiled.start(frozenset({stop}))
    opening = first.allowed()
    first.advance(encode(tokenizer, "{")[0])
    assert np.array_equal(compiled.start(frozenset({stop})).allowed(), opening)
    assert not np.array_equal(first.allowed(), opening)


def test_a_long_forced_text_is_the_same_guessed_or_not(compiler, tokenizer, stop):
    text = "the cat and the dog " * 12
    grammar = compiler.compile(Constraint("json", {"enum": [text, None]})).start(frozenset({stop}))
    tokens = encode(tokenizer, json.dumps(text))
    for at, token in enumerate(tokens):
        for end in range(max(at, 1), min(at + 3, len(tokens))):
            assert np.flatnonzero(grammar.allowed_after(tokens[at:end])).tolist() == [tokens[end]]
        assert grammar.allowed_after([*tokens[at : at + 1], *encode(tokenizer, "!")]) is None
        assert grammar.allowed()[token]
        grammar.advance(token)
    assert np.flatnonzero(grammar.allowed()).tolist() == [stop]


def only_text(tokenizer, text):
    """What is written under a schema that allows one string."""
    grammar = GrammarCompiler(tokenizer, len(tokenizer.hf)).compile(Constraint("json", {"enum": [text]}))
    grammar, tokens = grammar.start(frozenset({tokenizer.eos_token})), []
    while (token := int(grammar.allowed().argmax())) != tokenizer.eos_token:
        grammar.advance(token)
        tokens.append(token)
    return json.loads(tokenizer.decode(tokens))


@pytest.mark.parametrize("text", ["cat <|im_end|>", "<|im_start|>", "a <tag> b", "e\u0301 <th>"])
def test_any_text_can_be_written_whatever_tokens_spell_it(tiny_target, tmp_path, text):
    folder = shutil.copytree(tiny_target, tmp_path / "model")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_tokens(["<tag>", "<th>"])
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.save(str(folder / "tokenizer.json"))
    assert only_text(Tokenizer(folder), text) == text


def test_a_sentencepiece_vocabulary_spells_a_control_token_that_its_merges_reach(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *'▁"<>s', "s>"]
    vocabulary = {piece: place for place, piece in enumerate(pieces)}
    model = tokenizers.models.BPE(vocabulary, [("s", ">"), ("<", "s>")], unk_token="<unk>", byte_fallback=True)
    backend, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(pieces[:3])
    backend.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert only_text(Tokenizer(tmp_path), "é <s> <unk>") == "é <s> <unk>"
