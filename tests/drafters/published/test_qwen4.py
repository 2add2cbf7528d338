"""Qwen4's multi-token module against transformers' layer for it, and the drafters that cannot serve such a model."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayerHC

from forerun import LLM, SamplingParams
from forerun.errors import InputError, ModelError
from tests.drafters.published.cases import FORCED, PROMPT, TEXT, weight
from tests.drafters.published.probe import PARAMS, draft_logits, probed
from tests.families.cases import build, config_of
from tests.graphs import Replays, give_graphs

PATH = (150, 31)
NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "mtp_block": "layers.0",
    "hyper_connection_mixer": "hyper_connection_mixer",
}


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """As in vLLM, each depth goes on from the streams of the last, with its guess appended to the text."""
    folder, oracle = build(tmp_path_factory.mktemp("qwen4"), config_of("qwen4_exp", mtp_num_hidden_layers=1))
    model, mixer = oracle.model, oracle.model.hyper_connection_mixer
    module = MtpLayerHC(oracle.config, type(model.layers[1]), type(mixer.hc_norm), type(mixer), layer_idx=1)
    tensors = {name: weight(name, tensor.shape) for name, tensor in module.state_dict().items()}
    module.load_state_dict(tensors)
    saved = {f"mtp.{NAMES[name.split('.')[0]]}.{name.split('.', 1)[1]}": each for name, each in tensors.items()}
    save_file(load_file(folder / "model.safetensors") | saved, folder / "model.safetensors")

    streams, arguments, logits = [], {}, []
    for each in (mixer, module.hyper_connection_mixer):
        each.register_forward_pre_hook(lambda _, given: streams.append(given[0]))
    model.layers[1].register_forward_pre_hook(lambda _, __, given: arguments.update(given), with_kwargs=True)
    with torch.no_grad():
        model(torch.tensor([TEXT[:-1]]), use_cache=False)
        hidden = streams[-1]
        for depth in range(3):
            tokens = torch.tensor([[*TEXT[1:], *PATH[:depth]]])
            model(tokens, use_cache=False)  # for the mask and the angles of this length
            given = arguments["position_embeddings"], arguments["attention_mask"]
            logits.append(oracle.lm_head(module(model.embed_tokens(tokens), hidden, *given, None, None))[0, -1])
            hidden = torch.cat([hidden, streams[-1][:, -1:]], dim=1)
    return SimpleNamespace(target=folder, drafter="auto", path=PATH, logits=torch.stack(logits))


@pytest.mark.parametrize(
    "settings",
    [{}, {"backend": "reference"}, pytest.param({"tensor_parallel_size": 2}, marks=pytest.mark.ranks)],
    ids=["cpu", "reference", "two ranks"],
)
def test_logits_at_three_depths_match_after_trees_with_accepted_and_rejected_guesses(case, settings):
    torch.testing.assert_close(draft_logits(case, busy=True, **settings), case.logits, atol=5e-4, rtol=0)


def test_logits_match_after_a_hit_on_pages_of_a_request_that_went_on_otherwise(case):
    with probed(case, max_num_batched_tokens=11) as (llm, found):
        llm.generate([[*PROMPT[:32], FORCED]], SamplingParams(max_tokens=1, speculate=False))
        (output,) = llm.generate([PROMPT], PARAMS)
    assert output.num_cached_tokens == 32
    torch.testing.assert_close(*found, case.logits, atol=5e-4, rtol=0)


def test_logits_match_when_passes_and_their_n_grams_go_through_graphs(case, monkeypatch):
    replays = Replays()
    give_graphs(monkeypatch.setattr, replays)
    torch.testing.assert_close(draft_logits(case, busy=True), case.logits, atol=5e-4, rtol=0)
    assert replays.replayed


def test_the_defaults_draft_with_the_module_and_write_plain_decodings_text(case, caplog):
    with caplog.at_level("INFO", "forerun"), LLM(case.target, max_num_seqs=2) as llm:
        params = [SamplingParams(seed=3, max_tokens=24, ignore_eos=True, speculate=each) for each in (True, False)]
        guessed, plain = llm.generate([PROMPT] * 2, params)
    assert guessed.outputs[0].token_ids == plain.outputs[0].token_ids
    assert "multi-token module" in caplog.text and "WARNING" not in caplog.text


def test_drafters_that_read_one_residual_stream_are_refused(case, cases):
    with pytest.raises(InputError, match="A head reads one residual stream"):
        LLM(case.target, speculative_model="[self]")
    with pytest.raises(ModelError, match="reads one residual stream"):
        LLM(case.target, speculative_model=str(cases("eagle3-original").drafter))
