"""A pass can begin at any layer, as the timing of passes needs."""

import pytest
import torch

from forerun.ops import create_ops
from forerun.ops.replay import Taps
from forerun.paging.layout import StateSlots
from forerun.runtime.batch import Segment, build_batch
from tests.oracle import TEXT, assert_close, load, new_runner, our_logits


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", ["llama", "granite", "gemma4", "qwen3_5", "qwen4_exp"])
def test_layers_run_one_by_one_give_the_hidden_states_of_transformers_and_the_bits_of_one_pass(case, backend):
    with torch.no_grad():
        expected = case.oracle(torch.tensor([TEXT]), output_hidden_states=True).hidden_states
    model = load(case.folder, create_ops(backend, threads=1))
    batch = build_batch([Segment(range(5), 0, TEXT, state=StateSlots(0))])
    x = model.run(batch, new_runner(model).cache.state, Taps([0], torch.arange(len(TEXT)))).hidden[:, 0]
    state = new_runner(model).cache.state
    for layer in range(model.spec.layers):
        assert_close(x, expected[layer][0])
        x = model.run_layers(x, batch, state, range(layer, layer + 1))
    assert torch.equal(model.logits(x), our_logits(model))
