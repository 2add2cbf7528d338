"""`suppress_tokens`: tokens that a model's files say it must never write."""

import json

import pytest

from forerun import LLM, ModelError, SamplingParams
from tests.checkpoints.gguf.writing import write_gguf
from tests.tiny import VOCAB_SIZE, write_tiny_model

SUPPRESSED = [*range(3, VOCAB_SIZE, 2), 5000]


def suppressing(folder, tokens):
    (write_tiny_model(folder) / "generation_config.json").write_text(json.dumps({"suppress_tokens": tokens}))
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


def test_a_list_that_is_not_of_token_ids_is_refused(tmp_path):
    with pytest.raises(ModelError, match="suppress_tokens in the generation config"):
        LLM(suppressing(tmp_path, ["<image>"]))
