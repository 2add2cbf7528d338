import pytest
import torch

from forerun.ops.recording import Rotary
from forerun.ops.reference import ReferenceOps
from forerun.runtime.batch import Guess, Segment, build_batch
from tests.ops.programs import PAGES, PARENTS, Bound, path_of, record, tree

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int8]
SHAPES = {
    "plain": dict(heads=2, kv_heads=2, head_dim=64),
    "grouped": dict(heads=6, kv_heads=2, head_dim=32, normed=True),
    "many-queries": dict(heads=14, kv_heads=1, head_dim=6, gain=1.2, sinks="sinks"),
    "window": dict(heads=2, kv_heads=1, head_dim=80, window=19, sinks="sinks"),
    "short-window": dict(heads=1, kv_heads=1, head_dim=18, window=2, gain=None),
}
reference = ReferenceOps()


def attention(heads, kv_heads, head_dim, window=None, normed=False, gain=1.0, sinks=None):
    """The second of two layers of one kind."""
    rotary = gain and Rotary(tuple((100 ** -torch.linspace(0, 1, head_dim // 2)).tolist()), gain)
    widths = heads * head_dim, kv_heads * head_dim, kv_heads * head_dim

    def forward(weights, x):
        q, k, v = x.split(*widths)
        if normed:
            q, k = weights.norm(q, "q", 1e-6, head_dim), weights.norm(k, "k", 1e-6, head_dim)
        weights.store(v, k, head_dim, window)
        stored = weights.store(k.rotate(rotary, head_dim), v, head_dim, window)
        return weights.attend(q.rotate(rotary, head_dim), stored, head_dim**-0.5, sinks)

    return record(forward, sum(widths))


class Layer(Bound):
    def __init__(self, ops, shape, dtype):
        if dtype == torch.int8 and ops.name == "cuda":
            pytest.skip("The CUDA back end has no int8 cache.")
        super().__init__(ops, attention(**SHAPES[shape]), dtype=dtype)
        (self.pages,) = self.state.pages.values()

    def text(self, qkv, start):
        return self(qkv, Segment(PAGES, start, [0] * len(qkv)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_attention_matches_the_reference(ops, shape, dtype):
    ours, theirs = Layer(ops, shape, dtype), Layer(reference, shape, dtype)
    passes = [
        [Segment(PAGES, 0, [0] * 45), Segment([1, 3], 0, [0])],
        [Segment([1, 3], 1, [0] * 17), Segment(PAGES, 45, [0, 0], tree(PARENTS))],
        [Segment(PAGES, 47, [], [*tree(PARENTS)[-1:], Guess(0, 1 << 62 | 0b101)])],
    ]
    # A key that differs in its last bit may round the other way in a cache of 16 or 8 bits.
    tolerance = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.int8: 2e-2}[dtype]
    for segments in passes:
        qkv = ours.random_rows(sum(segment.rows for segment in segments))
        torch.testing.assert_close(ours(qkv, *segments), theirs(qkv, *segments), rtol=0, atol=tolerance)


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
    results = layer(torch.cat([text[-1:], nodes]), Segment(PAGES, 28, [0], guesses))[1:]
    for guess, result in zip(guesses, results, strict=True):
        path = path_of(guess)
        plain = Layer(ops, shape, dtype).text(torch.cat([text, nodes[path], following]), 0)
        assert torch.equal(result, plain[-2])

    def cache_slots(offsets):
        return [PAGES[(29 + offset) // 16] * 16 + (29 + offset) % 16 for offset in offsets]

    ops.move(layer.pages, cache_slots(path), cache_slots(range(len(path))))
    assert torch.equal(layer.text(following, 29 + len(path))[0], plain[-1])


def test_an_int8_cache_stays_near_float32_for_tokens_of_any_size():
    exact, rounded = (Layer(reference, "plain", dtype) for dtype in (torch.float32, torch.int8))
    qkv = exact.random_rows(40)
    qkv[:, 256:] *= torch.logspace(-4, 4, 40)[:, None]  # the values
    qkv[3] = 0
    expected = exact.text(qkv, 0)
    errors = (rounded.text(qkv, 0) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.min() > 1e-3 and errors.max() < 0.03


@pytest.mark.parametrize("window", [None, 100])
def test_rows_that_see_their_whole_block_do_so_whatever_their_positions(ops, window):
    def forward(weights, q, k, v):
        return weights.attend(q, weights.store(k, v, 16, window), 0.25)

    layer, (q, k, v) = Bound(ops, record(forward, 16, 16, 16)), torch.randn(3, 130, 16)
    text = build_batch([Segment(range(9), 0, [0] * 130)], ops.device)
    batch = text.replace(prefixes=torch.full_like(text.prefixes, 130))
    ours = layer.replay.run([each.to(ops.device) for each in (q, k, v)], batch, layer.state).output.cpu()
    seen = slice(-(window or 130), None)
    torch.testing.assert_close(ours, (q @ k[seen].T / 4).softmax(1) @ v[seen], rtol=0, atol=2e-5)


def test_a_sliding_layer_reads_its_own_table_and_no_page_that_was_returned(ops):
    layer = Layer(ops, "window", torch.float32)
    qkv = layer.random_rows(52)
    expected = Layer(ops, "window", torch.float32).text(qkv, 0)[50:]
    layer(qkv[:50], Segment(PAGES, 0, [0] * 50, window_pages=[3, 8, 1, 6]))
    layer.pages.keys[:, 3], layer.pages.values[:, 3] = torch.nan, torch.nan
    assert torch.equal(layer(qkv[50:], Segment([0] * 4, 50, [0, 0], window_pages=[0, 0, 1, 6])), expected)
