"""Convolutions, the gated delta rule and Mamba-2, over text, trees, commits and saved states."""

import pytest
import torch
from torch.nn import functional

from forerun.ops.reference import ReferenceOps
from forerun.paging.layout import StateSlots
from forerun.runtime.batch import Guess, Segment
from forerun.step import MAX_GUESSES
from tests.ops.programs import PAGES, PARENTS, Bound, path_of, record, tensor_of, tree

reference = ReferenceOps()
NODES = tree(PARENTS[:10])


def convolution(channels, width, bias):
    """Two layers, so that a layer's place in the state matters."""
    return record(lambda w, x: w.convolve(w.convolve(x, "a", width, bias), "b", width, bias), channels)


def delta(heads, key_heads, key_dim, value_dim):
    widths = key_heads * key_dim, key_heads * key_dim, heads * value_dim, heads, heads

    def forward(weights, x):
        q, k, v, beta, step = x.split(*widths)
        v = weights.recur(q, k, v, beta, step, key_dim, ("a.rate_bias", "a.step_bias"))
        return weights.recur(k, q, v, step, beta, key_dim, ("b.rate_bias", "b.step_bias"))

    return record(forward, sum(widths))


def mamba(heads, groups, key_dim, value_dim):
    widths = groups * key_dim, groups * key_dim, heads * value_dim, heads

    def forward(weights, x):
        q, k, v, step = (x * 0.5).split(*widths)
        v = weights.selective_scan(q, k, v, step, key_dim, ("a.rate_bias", "a.step_bias", "a.skip"))
        return weights.selective_scan(k, q, v, step, key_dim, ("b.rate_bias", "b.step_bias", "b.skip"))

    return record(forward, sum(widths))


PROGRAMS = {
    "convolution": convolution(37, 4, bias=False),
    "wide-convolution": convolution(1100, 2, bias=True),
    "delta": delta(4, 2, 6, 10),
    "wide-delta": delta(1, 1, 32, 72),
    "mamba": mamba(4, 2, 6, 42),
}


@pytest.fixture(params=PROGRAMS)
def program(request):
    return PROGRAMS[request.param]


def text(count, start=0, guesses=(), own=1, **slots):
    return Segment(PAGES, start, [0] * count, guesses, state=StateSlots(own, **slots))


def commit(layer, end, path, **slots):
    for kind, states in layer.state.recurrent.items():
        layer.ops.advance(kind, states, StateSlots(1, **slots), end, path)


def test_the_references_convolution_is_pytorchs():
    program = record(lambda w, x: w.convolve(x, "a", 3, bias=True), 5)
    x, (weight, bias) = torch.randn(9, 5), (tensor_of(each.part) for each in program.parameters)
    expected = functional.conv1d(functional.pad(x.T, (2, 0)), weight, bias, groups=5).T
    torch.testing.assert_close(Bound(reference, program)(x, text(9)), expected)


def test_recurrent_layers_match_the_reference(ops, program):
    ours, theirs = Bound(ops, program), Bound(reference, program)
    passes = [
        [text(7), text(1, own=2)],
        [text(3, 1, own=2), text(2, 7, NODES)],
        [
            text(0, 9, [Guess(0, 1 << MAX_GUESSES - 1 | NODES[-1].ancestry)])
        ],  # a draft model's tree grows over several passes
    ]
    for segments in passes:
        x = ours.random_rows(sum(segment.rows for segment in segments))
        torch.testing.assert_close(ours(x, *segments), theirs(x, *segments), rtol=0, atol=2e-5)


def test_recurrent_text_has_the_same_bits_however_it_is_cut(ops, program):
    layer = Bound(ops, program)
    x = layer.random_rows(10)
    whole = layer(x, text(10))
    for size in (1, 2, 5):
        assert torch.equal(torch.cat([layer(x[at : at + size], text(size, at)) for at in range(0, 10, size)]), whole)


def test_a_recurrent_node_has_the_bits_of_text_before_and_after_its_commit(ops, program):
    layer, plain = Bound(ops, program), Bound(ops, program)
    start, nodes, following = layer.random_rows(2), layer.random_rows(len(NODES)), layer.random_rows(1)
    results = layer(torch.cat([start, nodes]), text(2, 0, NODES))[2:]
    for node in (1, 6, 8, 9):
        path = path_of(NODES[node])
        expected = plain(torch.cat([start, nodes[path], following]), text(len(path) + 3))
        assert torch.equal(results[node], expected[-2])
    commit(layer, 2, path)
    assert torch.equal(layer(following, text(1, 2 + len(path)))[0], expected[-1])


def test_a_state_that_is_saved_in_a_text_or_in_a_commit_goes_on_with_the_same_bits(ops, program):
    layer = Bound(ops, program)
    x = layer.random_rows(9)
    whole = layer(x, text(9, own=0))
    layer(x[:8], text(5, 0, tree([None, 0, 1]), save=3, save_at=2))
    commit(layer, 5, [0, 1, 2], save=4, save_at=6)
    for slot, length in ((3, 2), (4, 6), (3, 2)):
        assert torch.equal(layer(x[length:], text(9 - length, length, own=2, restore=slot)), whole[length:])


def test_rows_without_a_slot_touch_no_state(ops, program):
    layer = Bound(ops, program)
    result = layer(layer.random_rows(3), Segment([0], 0, [], [Guess(0, 1)] * 3))
    assert not result.any()
    for states in layer.state.recurrent.values():
        assert states.committed.isnan().all() and states.records.isnan().all()
