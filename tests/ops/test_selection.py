"""An indexer's choice of groups, and attention over them."""

import pytest
import torch

from forerun.ops.recording import Span, Value, join
from forerun.ops.reference import ReferenceOps
from forerun.runtime.batch import Segment
from tests.ops.programs import PARENTS, Bound, path_of, record, tree

PAGES = torch.randperm(40, generator=torch.Generator().manual_seed(0)).tolist()
INDEX_HEADS, INDEX_DIM, HEADS, DIM = 7, 6, 14, 10
WIDTHS = INDEX_HEADS * INDEX_DIM, INDEX_DIM, HEADS * DIM, 2 * DIM, 2 * DIM


def indexed(ops, count, group, dtype=torch.float32):
    """Gives the chosen groups, and then attention's result."""

    def forward(weights, x):
        index_queries, index_keys, q, k, v = x.split(*WIDTHS)
        selection = weights.select(index_queries, weights.store(index_keys, index_keys, INDEX_DIM), count, group)
        numbers = Value(x.recording, selection.numbers, Span.of(count))
        return join([numbers, weights.attend(q, weights.store(k, v, DIM), DIM**-0.5, selection=selection)])

    return Bound(ops, record(forward, sum(WIDTHS)), dtype=dtype, pages=len(PAGES))


def rows_with_ties(count):
    """The indexer's inputs are signs. Its scores are then exact in every type, and many are equal."""
    rows = torch.randn(count, sum(WIDTHS))
    rows[:, : sum(WIDTHS[:2])].sign_()
    return rows


def stored_text(layer, rows):
    """Stores the keys and values of a text without attending to it, which takes the interpreter long."""

    def forward(weights, x):
        _, index_keys, _, k, v = x.split(*WIDTHS)
        weights.store(index_keys, index_keys, INDEX_DIM), weights.store(k, v, DIM)
        return join([k])

    storing = Bound(layer.ops, record(forward, sum(WIDTHS)))
    storing.state = layer.state
    storing(rows, Segment(PAGES, 0, [0] * len(rows)))
    return layer


def test_a_row_attends_to_its_best_groups_the_earlier_of_equals_first_and_to_the_unfinished_one(ops):
    rows = torch.zeros(14, sum(WIDTHS))
    queries, keys, _, _, values = rows.split(WIDTHS, dim=1)
    queries[:, 0], queries[:, INDEX_DIM] = 1, -0.5  # a negative product counts as 0
    keys[[2, 5, 8, 11], 0] = torch.tensor([1.0, -2, 3, 0.5])  # so the scores are 1, 1, 3 and 0.5
    values[:, 0] = 2.0 ** torch.arange(14) / 1024
    last = indexed(ops, 2, 3)(rows, Segment(PAGES, 0, [0] * 14))[-1]
    assert last[:2].tolist() == [0, 2]
    assert last[2].item() == pytest.approx(values[[0, 1, 2, 6, 7, 8, 12, 13], 0].mean().item())


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8"])
def test_a_long_selection_matches_the_reference_and_a_node_has_the_bits_of_text(ops, dtype):
    """The tree crosses a span's border, and its rows choose more positions than a span holds."""
    if dtype == "int8" and ops.name == "cuda":
        pytest.skip("The CUDA back end has no int8 cache.")
    dtype, guesses = getattr(torch, dtype), tree(PARENTS[:10])
    text, nodes = rows_with_ties(509), rows_with_ties(len(guesses))
    ours, theirs = (stored_text(indexed(each, 90, 3, dtype), text) for each in (ops, ReferenceOps()))
    results, expected = (each(nodes, Segment(PAGES, 509, [], guesses)) for each in (ours, theirs))
    if dtype != torch.int8:  # whose scale is no power of two, so that ties are broken by rounding
        torch.testing.assert_close(results, expected, rtol=0, atol=2e-5 if dtype == torch.float32 else 2e-2)
    assert (results - expected)[:, 90:].abs().mean() < 0.02
    path = path_of(guesses[-1])
    assert torch.equal(ours(nodes[path], Segment(PAGES, 509, [0] * len(path))), results[path])


def test_a_short_text_has_the_same_bits_alone_and_beside_one_that_drops_groups(ops):
    short, long = rows_with_ties(9), rows_with_ties(40 if ops.name != "cuda" else 14)
    alone = indexed(ops, 3, 3)(short, Segment(PAGES, 0, [0] * 9))
    segments = Segment(PAGES[1:], 0, [0] * len(long)), Segment(PAGES, 0, [0] * 9)
    assert torch.equal(indexed(ops, 3, 3)(torch.cat([long, short]), *segments)[len(long) :], alone)
