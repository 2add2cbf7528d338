import pytest

from forerun.chat.template import ChatTemplate
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.corrections import tokenization_was_corrected
from forerun.checkpoints.gguf.tokenizer import build_tokenizer, read_end_tokens
from forerun.config.model_fields import Fields
from forerun.errors import ModelError
from forerun.text.tokenizer import Tokenizer
from tests.checkpoints.gguf.writing import write_gguf
from tests.tiny import EOS, VOCAB_SIZE

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
HELLO = [{"role": "user", "content": "hi"}]


def metadata(tokens, **keys):
    keys |= {"tokens": list(tokens), "token_type": list(tokens.values())}
    return Fields({f"tokenizer.ggml.{key}": value for key, value in keys.items()}, "the header of tiny.gguf")


def tokenizer(tokens, **keys):
    return Tokenizer(lambda: build_tokenizer(metadata(tokens, **keys)))


def pieces(tokenizer, text):
    return tokenizer.hf.convert_ids_to_tokens(tokenizer.encode(text))


def test_tokens_and_template_are_those_of_the_original(tiny_target, tmp_path):
    ours, original = (
        Checkpoint.open(write_gguf(tmp_path / "t.gguf", tiny_target)).load_tokenizer(),
        Tokenizer(tiny_target),
    )
    messages = [{"role": "user", "content": "what is  it for? 12 é\N{GRINNING FACE}\n\n<|im_end|> go"}]
    text = ours.render_chat(messages)
    assert text == original.render_chat(messages)
    assert ours.encode(text) == original.encode(text)
    assert ours.decode(ours.encode(text)) == original.decode(original.encode(text))
    assert (ours.special_tokens, ours.eos_token) == (original.special_tokens, original.eos_token)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("gpt-2", ["1111"]),
        ("smollm", ["1"] * 4),
        ("dbrx", ["11", "1", "1"]),
        ("llama-bpe", ["<s>", "111", "1"]),  # 111 has no merge
    ],
)
def test_splitting_rule_decides_how_digits_join(rule, expected):
    tokens = dict.fromkeys(["1", "11", "111", "1111"], NORMAL) | {"<s>": CONTROL}
    assert (
        pieces(tokenizer(tokens, model="gpt2", pre=rule, merges=["1 1", "11 11"], bos_token_id=4), "1111") == expected
    )


def test_sentencepiece_joins_the_best_score_first_and_falls_back_to_bytes():
    tokens = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL, "<0x21>": BYTE}
    tokens |= dict.fromkeys(["▁", "a", "b", "c", "ab", "bc", "▁a"], NORMAL) | {"[PAD11]": UNUSED}
    ours = tokenizer(tokens, model="llama", scores=[0.0] * 8 + [-3.0, -1.0, -2.0, 0.0])
    assert pieces(ours, "abc!</s>b") == ["<s>", "▁a", "bc", "<0x21>", "</s>", "▁", "b"]
    assert ours.decode([*ours.encode("abc! b"), 11]) == "abc! b"


def test_every_token_that_ends_a_turn_ends_a_text():
    tokens = {"a": NORMAL, "<eos>": NORMAL, "stop": CONTROL, "<|eot_id|>": CONTROL, "<|end|>": CONTROL}
    assert read_end_tokens(metadata(tokens, eos_token_id=2)) == {1, 2, 3, 4}
    assert read_end_tokens(metadata(tokens | {"<|return|>": CONTROL})) == {1, 3, 5}


@pytest.mark.parametrize(("keys", "name"), [({"model": "rwkv"}, "rwkv"), ({"model": "gpt2", "pre": "new"}, "new")])
def test_unknown_tokenizer_is_refused_by_name(keys, name):
    with pytest.raises(ModelError, match=rf'tiny\.gguf sets .* to "{name}"'):
        tokenizer({"a": NORMAL}, **keys)


def test_markers_that_are_typed_as_ordinary_pieces_are_control_tokens(tiny_target, tmp_path):
    keys = {"token_type": [NORMAL] * VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 0}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    checkpoint = Checkpoint.open(write_gguf(tmp_path / "t.gguf", tiny_target, metadata=keys))
    ours, original = ChatTemplate(checkpoint.load_tokenizer()), ChatTemplate(Tokenizer(tiny_target))
    assert ours.encode(HELLO) == original.encode(HELLO)
    assert EOS in checkpoint.eos_tokens
    assert EOS not in ours.encode([{"role": "user", "content": "<|im_end|>"}])[:12]
    assert tokenization_was_corrected(checkpoint)


def test_gemma_4_gets_a_start_token_though_its_file_says_otherwise():
    tokens = {"<bos>": CONTROL, "a": NORMAL}
    assert pieces(tokenizer(tokens, model="gemma4", bos_token_id=0, add_bos_token=False), "a") == ["<bos>", "a"]
    assert pieces(tokenizer(tokens, model="gpt2", pre="llama-bpe", bos_token_id=0, add_bos_token=False), "a") == ["a"]


@pytest.mark.parametrize(
    ("adds", "opening", "starts", "corrected"),
    [
        (True, "", 1, True),
        (True, "{{ bos_token }}", 1, False),
        (True, "<|endoftext|>", 1, False),
        (False, "", 0, False),
    ],
)
def test_a_chat_has_one_start_token_if_the_file_asks_for_it(tiny_target, tmp_path, adds, opening, starts, corrected):
    keys = {"tokenizer.ggml.add_bos_token": adds, "tokenizer.ggml.bos_token_id": 0}
    keys["tokenizer.chat_template"] = opening + "{% for message in messages %}{{ message.content }}{% endfor %}"
    checkpoint = Checkpoint.open(write_gguf(tmp_path / "t.gguf", tiny_target, metadata=keys))
    for _start in ("first", "from the cache"):
        tokens = ChatTemplate(checkpoint.load_tokenizer()).encode(HELLO)
        assert tokens == [0] * starts + Tokenizer(tiny_target).encode("hi")
    assert tokenization_was_corrected(checkpoint) == corrected


@pytest.mark.parametrize(("composes", "text"), [(True, "\u00e9"), (False, "e\u0301")])
def test_accents_are_composed_if_the_file_says_that_the_original_does(tiny_target, tmp_path, composes, text):
    file = write_gguf(tmp_path / "t.gguf", tiny_target, metadata={"tokenizer.ggml.normalizer.nfc": composes})
    assert Checkpoint.open(file).load_tokenizer().encode("e\u0301") == Tokenizer(tiny_target).encode(text)
