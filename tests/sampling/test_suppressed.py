"""`suppress_tokens`: tokens that a model's files say it must never write."""

import json

import pytest

from forerun import LLM, ModelError, SamplingParams
from tests.checkpoints.gguf.writing import write_gguf
from tests.tiny import VOCAB_SIZE, write_tiny_model

SUPPRESSED = [*range(3, VOCAB_SIZE, 2), 5000]


def suppressing(folder, tokens, **others):
    (write_tiny_model(folder) / "generation_config.json").write_text(json.dumps({"suppress_tokens": tokens} | others))
    return folder


@pytest.mark.parametrize("form", ["folder", "gguf"])
def test_a_suppressed_token_is_never_written_or_guessed(tiny_target, tmp_path, form):
    if form == "gguf":
        model = write_gguf(tmp_path / "t.gguf", tiny_target, metadata={"tokenizer.ggml.suppress_tokens": SUPPRESSED})
    else:
        model = suppressing(tmp_path, SUPPRESSED)
    settings = [{"temperature": 0}, {"temperature": 2, "seed": 1}, {"temperature": 0, "logit_bias": {5: 100}}]
    params = [SamplingParams(max_tokens=31, ignore_eos=True, **each) for each in settings]
    with LLM(model, speculative_config={"model": str(model), "shape": [1, 1], "quantization": "none"}) as llm:
        outputs = llm.generate([[5, 7, 9]] * 3, params)
    assert {token for output in outputs for token in output.outputs[0].token_ids}.isdisjoint(SUPPRESSED)
    assert [output.speculation.passes for output in outputs] == [11] * 3


def test_a_bad_word_of_one_token_is_never_written_and_other_rules_are_named(tmp_path, caplog):
    rules = {"eos_token_id": 9, "bad_words_ids": [[5], [7, 8], [9]], "begin_suppress_tokens": [11]}
    with LLM(suppressing(tmp_path, [], **rules), speculative_model=None) as llm:
        params = [SamplingParams(max_tokens=1, temperature=0, logit_bias={token: 100}) for token in (5, 7, 9)]
        first = [output.outputs[0].token_ids[0] for output in llm.generate([[4, 6]] * 3, params)]
    assert (first[0] != 5, first[1:]) == (True, [7, 9])
    assert "does not apply begin_suppress_tokens, the bad_words_ids of several tokens" in caplog.text


def test_a_list_that_is_not_of_token_ids_is_refused(tmp_path):
    with pytest.raises(ModelError, match="suppress_tokens in the generation config"):
        LLM(suppressing(tmp_path, ["<image>"]))
