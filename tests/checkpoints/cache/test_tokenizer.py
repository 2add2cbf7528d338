"""A tokenizer from the cache against transformers' own."""

import json

import pytest
from transformers import AutoTokenizer

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.text.tokenizer import Tokenizer
from tests.checkpoints.gguf.writing import write_gguf
from tests.tiny import write_tiny_model

MESSAGES = [{"role": "user", "content": "the cat é\n"}]
TEMPLATE = "{{ eos_token }}{{ image_token }}{{ messages[0].content }}{{ tools | length if tools }}"


def configure(folder, **settings):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return folder


def second_start(model, template=None):
    Checkpoint.open(model).load_tokenizer("{{ 'only for the first start' }}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Tokenizer, "_original", None)
        tokenizer = Checkpoint.open(model).load_tokenizer(template)
        return tokenizer, tokenizer.render_chat(MESSAGES, tools=[{}])


@pytest.fixture
def folder(tmp_path):
    return write_tiny_model(tmp_path / "model")


def test_it_has_what_the_config_adds_to_the_vocabularys_file(folder):
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    templates = [{"name": "default", "template": "none"}, {"name": "tool_use", "template": TEMPLATE}]
    configure(folder, chat_template=templates, extra_special_tokens={"image_token": "<picture>"})
    (ours, text), theirs = second_start(folder), AutoTokenizer.from_pretrained(folder)
    assert text == theirs.apply_chat_template(MESSAGES, tools=[{}], tokenize=False)
    assert "<picture>" in text
    assert ours.encode(text) == theirs.encode(text)
    assert ours.eos_token == theirs.eos_token_id


def test_template_that_is_given_wins_and_reaches_the_users_copy(folder):
    tokenizer, text = second_start(folder, "{{ messages | length }}")
    assert text == tokenizer.copy_hf().apply_chat_template(MESSAGES, tokenize=False) == "1"


def test_edited_template_is_seen(folder):
    second_start(folder)
    (folder / "chat_template.jinja").write_text("{{ 'edited' }}")
    assert second_start(folder)[1] == "edited"


def test_tokenizer_that_its_saved_form_would_change_is_not_kept(folder, cache):
    checkpoint = Checkpoint.open(configure(folder, split_special_tokens=True))
    first, second = checkpoint.load_tokenizer(), checkpoint.load_tokenizer()
    assert second.encode("<|im_end|>") == first.encode("<|im_end|>") != [first.added_token_ids["<|im_end|>"]]
    assert not cache.exists()


def test_gguf_file_gives_the_same_tokens_and_the_same_warning(folder, caplog):
    metadata = {"tokenizer.ggml.add_eos_token": True, "tokenizer.chat_template": TEMPLATE}
    tokenizer, text = second_start(write_gguf(folder / "model.gguf", folder, metadata=metadata))
    assert text == tokenizer.hf.apply_chat_template(MESSAGES, tools=[{}], tokenize=False)
    assert tokenizer.encode(text) == tokenizer.hf.encode(text)
    assert caplog.text.count("no end token") == 2
