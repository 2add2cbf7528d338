from dataclasses import fields

import pytest
import torch

from forerun.ops.base import Ops
from forerun.ops.reference import ReferenceOps
from forerun.ops.types import Attention, Batch, Block, Norm, Rotary
from forerun.runtime.batch import Guess, Segment, build_batch

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
SHAPES = {
    "plain": dict(heads=2, kv_heads=2, head_dim=64),
    "grouped": dict(heads=6, kv_heads=2, head_dim=32, normed=True),
    "many-queries": dict(heads=14, kv_heads=1, head_dim=6, gain=1.2),
    "window": dict(heads=2, kv_heads=1, head_dim=80, window=19),
    "short-window": dict(heads=1, kv_heads=1, head_dim=18, window=2, gain=None),
}
PAGES = [7, 2, 9, 0, 4, 11, 5]
PARENTS = [None, None, 0, 1, 0, 2, 3, 5, 4, 7, 6, 9, 9, 11, 8, 13, 10, 15]
reference = ReferenceOps()


def make_attention(device, heads, kv_heads, head_dim, window=None, normed=False, gain=1.0):
    rotary = gain and Rotary((100 ** -torch.linspace(0, 1, head_dim // 2)).to(device), gain)
    norms = [Norm(torch.linspace(start, 1.5, head_dim).to(device), 1e-6) if normed else None for start in (0.5, 1)]
    return Attention(heads, kv_heads, head_dim, head_dim**-0.5, rotary, window, *norms)


def tree(parents):
    guesses = []
    for node, parent in enumerate(parents):
        guesses.append(Guess(0, 1 << node | (0 if parent is None else guesses[parent].ancestry)))
    return guesses


def batch_on(device, segments):
    batch = build_batch(segments)
    return Batch(*(getattr(batch, field.name).to(device) for field in fields(batch)))


class Layer:
    """One layer's attention, over a cache whose unused slots hold `dirt`."""

    def __init__(self, ops, shape, dtype, dirt=torch.nan):
        self.ops, self.attention = ops, make_attention(ops.device, **SHAPES[shape])
        self.pages = ops.new_pages(2, 12, self.attention.kv_heads, self.attention.head_dim, dtype)
        self.pages.keys.fill_(dirt), self.pages.values.fill_(dirt)

    def random_rows(self, count):
        return torch.randn(count, (self.attention.heads + 2 * self.attention.kv_heads) * self.attention.head_dim)

    def run(self, qkv, *segments):
        batch = batch_on(self.ops.device, segments)
        return self.ops.attend(qkv.to(self.ops.device, copy=True), self.attention, self.pages, 1, batch).cpu()

    def text(self, qkv, start):
        return self.run(qkv, Segment(PAGES, start, [0] * len(qkv)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_attention_matches_the_reference(ops, shape, dtype):
    ours, theirs = Layer(ops, shape, dtype), Layer(reference, shape, dtype, dirt=0)
    passes = [
        [Segment(PAGES, 0, [0] * 45), Segment([1, 3], 0, [0])],
        [Segment([1, 3], 1, [0] * 17), Segment(PAGES, 45, [0, 0], tree(PARENTS))],
        [Segment(PAGES, 47, [], [*tree(PARENTS)[-1:], Guess(0, 1 << 62 | 0b101)])],
    ]
    # A key that differs in its last bit may round the other way in a 16-bit cache.
    tolerance = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}[dtype]
    for segments in passes:
        qkv = ours.random_rows(sum(segment.rows for segment in segments))
        torch.testing.assert_close(ours.run(qkv, *segments), theirs.run(qkv, *segments), rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_prefill_chunks_and_decoding_give_the_same_bits(ops, shape, dtype):
    qkv = Layer(ops, shape, dtype).random_rows(70)
    whole = Layer(ops, shape, dtype).text(qkv, 0)
    for size in (1, 5, 33):
        layer = Layer(ops, shape, dtype)
        assert torch.equal(torch.cat([layer.text(qkv[at : at + size], at) for at in range(0, 70, size)]), whole)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_tree_node_has_the_bits_of_plain_decoding_before_and_after_it_is_moved(ops, shape, dtype):
    layer, guesses = Layer(ops, shape, dtype), tree(PARENTS)
    text, nodes, following = layer.random_rows(29), layer.random_rows(len(guesses)), layer.random_rows(1)
    layer.text(text[:-1], 0)
    results = layer.run(torch.cat([text[-1:], nodes]), Segment(PAGES, 28, [0], guesses))[1:]
    for guess, result in zip(guesses, results, strict=True):
        path = [node for node in range(len(guesses)) if guess.ancestry >> node & 1]
        plain = Layer(ops, shape, dtype).text(torch.cat([text, nodes[path], following]), 0)
        assert torch.equal(result, plain[-2])

    def cache_slots(offsets):
        return [PAGES[(29 + offset) // 16] * 16 + (29 + offset) % 16 for offset in offsets]

    ops.move(layer.pages, cache_slots(path), cache_slots(range(len(path))))
    assert torch.equal(layer.text(following, 29 + len(path))[0], plain[-1])


@pytest.mark.parametrize("storage", ["float32", "bfloat16", "int8", "int4"])
def test_a_fused_stack_gives_the_bits_of_its_ops_in_turn(ops, storage):
    def matrix(*outputs, inputs=40, activation="none"):
        return ops.pack([torch.randn(count, inputs) * 0.2 for count in outputs], storage, activation=activation)

    def block(gain, window):
        first, second = (Norm(torch.rand(40).to(ops.device), 1e-5) for _ in range(2))
        attention = make_attention(ops.device, 4, 2, 12, window, gain=gain)
        up, down = matrix(70, 70, activation="swiglu"), matrix(40, inputs=70)
        return Block(first, matrix(48, 24, 24), attention, matrix(40, inputs=48), second, up, down)

    blocks = [block(1.0, None), block(1.5, 7), block(1.0, None)]
    length, nodes = (6, 3) if ops.name == "cuda" else (20, len(PARENTS))  # Triton's interpreter is slow
    batch = batch_on(ops.device, [Segment(PAGES, 0, [0] * length, tree(PARENTS[:nodes])), Segment([1], 0, [0] * 3)])
    start = torch.randn(len(batch.tokens), 40).to(ops.device)
    fused, composed = start.clone(), start.clone()
    dtype = torch.bfloat16 if storage == "bfloat16" else torch.float16
    pages, expected = (ops.new_pages(3, 12, 2, 12, dtype) for _ in range(2))
    pages.keys.zero_(), pages.values.zero_(), expected.keys.zero_(), expected.values.zero_()
    ops.stack(blocks)(fused, pages, batch, range(1))
    ops.stack(blocks)(fused, pages, batch, range(1, 3))
    Ops.stack(ops, blocks)(composed, expected, batch, range(3))
    assert torch.equal(fused, composed)
    assert torch.equal(pages.keys, expected.keys) and torch.equal(pages.values, expected.values)
    assert not torch.equal(fused, start)
