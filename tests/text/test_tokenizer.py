import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, processors

from forerun import InputError, ModelError
from forerun.chat.conversation import Conversation
from forerun.chat.template import ChatTemplate
from forerun.text.detokenizer import Detokenizer
from forerun.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "hi"}]
TEXTS = ["the end of it", "日本語 and 👩‍🚀", "  two  spaces ,\n\ttab", "é\u00a0\u00ad\u0120"]


@pytest.fixture(scope="module")
def byte_level(tiny_target):
    return Tokenizer(tiny_target)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Built like Llama 2's: a start token, a mark for spaces, and bytes for what has no piece."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thei", "▁t", "▁th", "▁the"]
    merges = [("▁", "t"), ("▁t", "h"), ("▁th", "e")]
    made = tokenizers.Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges, byte_fallback=True))
    made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    made.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    made.add_special_tokens(["<s>", "</s>"])
    made.add_tokens([tokenizers.AddedToken("▁harbour", normalized=False), "quay"])
    made.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    made.enable_truncation(4)
    made.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(folder)


@pytest.fixture(params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("text", TEXTS)
def test_pieces_join_to_the_text_wherever_the_prompt_ends(tokenizer, text):
    tokens = tokenizer.encode(text)
    assert tokenizer.decode(tokens) == text
    whole = Detokenizer(tokenizer)
    pieces = [whole.add(token) for token in tokens]
    assert "".join(pieces) == text
    for split in range(len(tokens)):
        rest = Detokenizer(tokenizer, tokens[:split])
        assert [rest.add(token) for token in tokens[split:]] == pieces[split:]


def test_a_word_after_a_prompt_keeps_its_space(sentencepiece):
    [start, the] = sentencepiece.encode("the")
    assert Detokenizer(sentencepiece, [start, the]).add(the) == " the"
    assert Detokenizer(sentencepiece, [start]).add(the) == "the"


@pytest.mark.parametrize("skip", [True, False])
def test_prompt_and_output_join_to_the_decoding_of_all_their_tokens(sentencepiece, skip):
    ids = [sentencepiece.vocabulary()[piece] for piece in ("<s>", "▁the", "e", "▁", "▁harbour", "quay")]
    for tokens in itertools.product(ids, repeat=3):
        for split in range(3):
            detokenizer = Detokenizer(sentencepiece, tokens[:split], skip)
            output = "".join(map(detokenizer.add, tokens[split:]))
            assert sentencepiece.decode(tokens[:split], skip) + output == sentencepiece.decode(tokens, skip)
    assert Detokenizer(sentencepiece, ids[:2], skip).add(ids[4]) == " harbour"


def test_special_tokens_show_only_when_asked_for(tokenizer):
    assert Detokenizer(tokenizer).add(tokenizer.eos_token) == ""
    assert Detokenizer(tokenizer, skip_special_tokens=False).add(tokenizer.eos_token) == tokenizer.hf.eos_token


def test_an_id_that_only_pads_the_vocabulary_has_no_text(tokenizer):
    assert (tokenizer.token_bytes(5000), tokenizer.decode([5000])) == (b"", "")


def test_a_template_that_writes_the_start_token_gives_exactly_one(sentencepiece):
    template = "{{ bos_token }}{{ messages[0].content }}"
    tokens = ChatTemplate(sentencepiece, source=template).render(Conversation.read(HELLO)).tokens()
    assert tokens.count(0) == 1 and tokens[0] == 0
    assert sentencepiece.encode(sentencepiece.render_chat(HELLO, chat_template=template)) == tokens


def test_a_model_without_a_template_says_so(sentencepiece):
    with pytest.raises(InputError, match="no chat template"):
        sentencepiece.render_chat(HELLO)


def test_a_template_may_come_from_a_file_that_exists(tiny_target, tmp_path):
    file = tmp_path / "chat.jinja"
    with pytest.raises(InputError, match="neither a file nor"):
        Tokenizer(tiny_target, str(file))
    file.write_text("Q: {{ messages[0].content }}", encoding="utf-8-sig")
    assert Tokenizer(tiny_target, str(file)).render_chat(HELLO) == "Q: hi"


def test_a_missing_or_broken_tokenizer_is_a_model_error(tmp_path):
    with pytest.raises(ModelError, match="has no tokenizer"):
        Tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ModelError, match="cannot be loaded"):
        Tokenizer(tmp_path)


def test_threads_share_a_tokenizer_whatever_is_done_to_its_copy(byte_level):
    assert len(byte_level.copy_hf().encode(TEXTS[1], truncation=True, max_length=2)) == 2
    texts = [text * 20 for text in TEXTS] * 25
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: byte_level.decode(byte_level.encode(text)), texts)) == texts
