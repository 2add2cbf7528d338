"""What the contract tests are too small to reach: splits, long contexts and huge offsets."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from forerun.ops.noise import noise_key
from forerun.ops.operations import MatMul
from forerun.ops.recording import Rotary
from forerun.ops.reference import ReferenceOps
from forerun.ops.state import Convolution, Recurrence
from forerun.ops.types import RowSamplingParams
from forerun.paging.layout import StateSlots
from forerun.runtime.batch import Guess, Segment, build_batch
from tests.gpu import HAS_GPU
from tests.ops.programs import Bound, record

pytestmark = pytest.mark.triton
reference = ReferenceOps()
DIM = 16


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class LongText:
    """A cache that holds a random text in shuffled pages, and NaN in every slot that no later row sees."""

    def __init__(self, length, dtype, window=None, heads=3, dim=DIM):
        def forward(weights, x):
            q, k, v = x.split(heads * dim, dim, dim)
            q, k = q.rotate(rotary, dim), k.rotate(rotary, dim)
            return weights.attend(q, weights.store(k, v, dim, window), dim**-0.5)

        rotary = Rotary(tuple((100 ** -torch.linspace(0, 1, dim // 2)).tolist()))
        self.program = record(forward, (heads + 2) * dim)
        (self.kind,) = self.program.state
        self.table = torch.randperm(length // 16 + 6).tolist()
        self.stored = torch.randn(2, len(self.table) * 16, dim).to(dtype)
        self.stored[:, length:] = self.stored[:, : length - window + 1 if window else 0] = torch.nan

    def layer(self, ops):
        layer = Bound(ops, self.program)
        pages = layer.state.pages[self.kind] = ops.new_pages(self.kind, 1, len(self.table), self.stored.dtype)
        for kept, stored in zip((pages.keys, pages.values), self.stored, strict=True):
            kept[0, self.table, 0] = stored.unflatten(0, (-1, 16)).to(ops.device)
        return layer

    def rows(self, count):
        return torch.randn(count, self.program.inputs[0].width)


@pytest.mark.parametrize(
    ("length", "dtype", "window", "dim"),
    [
        (1210, torch.float32, None, DIM),
        (1210, torch.float16, 200, DIM),
        (315, torch.float16, None, DIM),
        (315, torch.bfloat16, None, DIM),
        (188, torch.float16, None, 128),
        (188, torch.float16, 150, 512),
    ],
    ids=str,
)
def test_attention_over_a_long_text_matches_the_reference(triton_ops, length, dtype, window, dim):
    text = LongText(length, dtype, window, 13 if dim == DIM else 4, dim)  # tiles of four rows
    segments = [Segment(text.table[-1:], 0, [0]), Segment(text.table, length, [0] * 4, [Guess(0, 1), Guess(0, 2)])]
    qkv = text.rows(7)
    ours, theirs = (text.layer(ops)(qkv, *segments) for ops in (triton_ops, reference))
    tolerance = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}[dtype]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("dtype", "window"), [(torch.float16, None), (torch.float32, 70), (torch.bfloat16, None)], ids=str
)
def test_a_node_has_the_bits_of_plain_decoding_where_its_path_crosses_a_boundary(triton_ops, dtype, window):
    length = 188  # the near keys of position 190 begin a block later than those of 189
    text = LongText(length, dtype, window)
    ancestries = [0b1, 0b10, 0b110, 0b1001, 0b10110]
    qkv = text.rows(6)
    tree = Segment(text.table, length, [0], [Guess(0, ancestry) for ancestry in ancestries])
    nodes, layer = text.layer(triton_ops)(qkv, tree), text.layer(triton_ops)
    for depth, row in enumerate([0, 2, 3, 5]):
        plain = layer(qkv[row, None], Segment(text.table, length + depth, [0]))
        assert torch.equal(plain[0], nodes[row])


@pytest.mark.parametrize(("storage", "activation"), [("float16", "swiglu"), ("int4", "none"), ("bfloat16", "none")])
def test_a_product_that_is_split_along_its_inputs_is_right_and_keeps_a_rows_bits(triton_ops, storage, activation):
    def forward(weights, x, residual):
        matrix = replace(weights._matrix(x.span, {"matrix": 40}, bias=True), activation=activation)
        return residual + weights.recording.add(residual.span, MatMul, x.columns, matrix)

    program = record(forward, 1100, 40 if activation == "none" else 20)
    layer = Bound(triton_ops, program, storage)
    x = layer.random_rows(33)
    result, expected = layer(x), Bound(reference, program, storage)(x)
    torch.testing.assert_close(result, expected, rtol=0, atol=3e-2 if storage == "bfloat16" else 5e-3)
    assert torch.equal(layer(x[20:21])[0], result[20])


def test_every_choice_is_in_one_tile_of_its_expert_and_no_other_expert_has_a_tile(triton_ops):
    from forerun.ops.cuda.experts import group_choices
    from forerun.ops.cuda.tiles import TILES

    many = torch.tensor([1, 1, 1, 1, 1, 4, 5, 8])[torch.randint(8, (300, 2))]
    for chosen, size in ((torch.tensor([[8, 2]]), TILES[0]), (many, TILES[0]), (many, TILES[2])):
        routing = torch.cat([chosen, chosen], dim=1).float().to(triton_ops.device)
        order, tiles = (each.tolist() for each in group_choices(routing, 10, size)[:2])
        found = [(expert, order[first : min(first + size.rows, end)]) for expert, first, end in tiles if first < end]
        choices = {expert: (chosen.flatten() == expert).nonzero().flatten() for expert in chosen.unique().tolist()}
        assert found == [(expert, tile.tolist()) for expert, own in choices.items() for tile in own.split(size.rows)]


def test_a_convolution_reads_across_its_tiles_of_rows(triton_ops):
    program = record(lambda weights, x: weights.convolve(x, "convolution", 4), 5)
    chain = [Guess(0, (2 << node) - 1) for node in range(40)]  # whose masks round up as floats
    x, segment = torch.randn(60, 5), Segment(range(4), 0, [0] * 20, chain, state=StateSlots(0))
    torch.testing.assert_close(Bound(triton_ops, program)(x, segment), Bound(reference, program)(x, segment))


def test_an_activation_beyond_float16_saturates_in_a_quantized_product(triton_ops):
    x = torch.tensor([[1e6, 0.0]], device=triton_ops.device)
    assert triton_ops.linear(x, triton_ops.pack([torch.ones(1, 2)], "int4")).item() == 65504


def test_choices_are_merged_across_stretches_of_the_vocabulary(triton_ops):
    logits = torch.randn(3, 4200) * 3 - 20
    logits[0, [7, 4199, 2048]] = torch.tensor([-0.0, 0.0, 0.0])
    logits[2, 4100] = torch.nan
    draws = [RowSamplingParams(), RowSamplingParams(1.5, top_p=0.9, key=noise_key(1, 2, 3)), RowSamplingParams()]
    ours, theirs = triton_ops.sample(logits.to(triton_ops.device), draws, 12), reference.sample(logits, draws, 12)
    assert ours.tokens.tolist() == theirs.tokens.tolist()
    assert ours.tokens[0, :3].tolist() == [7, 2048, 4199]


def untouched(device, *shape, dtype=torch.float16):
    """Gigabytes that cost nothing on a CPU, since only the pages that are used are ever mapped."""
    try:
        return torch.empty(shape, dtype=dtype, device=device)
    except RuntimeError:
        pytest.skip("needs 9 GB of address space")


def grown(matrix, *shape):
    """With these first axes, of which only the last entry is set: to the matrix's own values."""
    (piece,) = matrix.pieces
    small = piece.fields.body
    values = untouched(small.device, *shape, *small.shape[len(shape) :])
    values[-1] = small[0]
    return replace(piece, fields=piece.fields._replace(body=values))


def test_the_cache_is_addressed_past_two_to_the_31_elements(triton_ops):
    ops, count = triton_ops, 2**31 // (16 * DIM) + 20
    text = LongText(130, torch.float16)
    layer = text.layer(ops)
    small = layer.state.pages[text.kind]
    huge = replace(small, **{name: untouched(ops.device, 1, count, 1, 16, DIM) for name in ("keys", "values")})
    shift, qkv = count - len(text.table), text.rows(1)
    huge.keys[:, shift:], huge.values[:, shift:] = small.keys, small.values
    expected = layer(qkv, Segment(text.table, 130, [0]))
    layer.state.pages[text.kind] = huge
    result = layer(qkv, Segment([page + shift for page in text.table], 130, [0]))
    assert torch.equal(result, expected)
    page = text.table[0] + shift
    ops.move(huge, [page * 16 + 1], [page * 16])
    assert torch.equal(huge.values[0, page, 0, 0].cpu(), text.stored[1, 1])


def test_experts_and_states_are_addressed_past_two_to_the_31_elements(triton_ops):
    from forerun.ops.cuda.matrix import stack
    from forerun.ops.cuda.multiply import Groups, multiply_grouped

    ops, experts = triton_ops, 2**31 // (64 * 128) + 1
    x, small = torch.randn(1, 128).half().to(ops.device), ops.pack([torch.randn(64, 128)], "float16")
    huge = replace(stack([small]), pieces=(grown(stack([small]), experts),))
    lists = [0], [[experts - 1, 0, 1]], [experts - 1]
    groups = Groups(*(torch.tensor(each, dtype=torch.int32, device=ops.device) for each in lists), small.tiles[0])
    assert torch.equal(multiply_grouped(x, huge, groups, 1, torch.float32), ops.linear(x.float(), small))

    del huge
    for kind in (Convolution(64, 3), Recurrence(2, 8, 8)):
        states, last = ops.new_states(kind, 1, 1, 0), 2**31 // kind.state_floats + 1
        states = replace(states, committed=untouched(ops.device, 1, last + 1, kind.state_floats, dtype=torch.float32))
        before = states.committed[0, 0].normal_().clone()
        ops.advance(kind, states, StateSlots(0, save=last, save_at=5), 5, [0])
        assert torch.equal(states.committed[0, last], before)


def test_weights_and_logits_are_addressed_past_two_to_the_31_elements(triton_ops, monkeypatch):
    from forerun.ops.cuda.multiply import multiply
    from forerun.ops.cuda.sample import best_choices

    if not HAS_GPU:
        from triton.runtime.interpreter import GridExecutor, interpreter_builder

        def run_last_program(executor, *arguments, **options):
            grid, executor.grid = (*executor.grid, 1, 1)[:3], (1, 1, 1)
            with monkeypatch.context() as patch:
                patch.setattr(interpreter_builder, "grid_idx", tuple(size - 1 for size in grid), raising=False)
                patch.setattr(interpreter_builder, "set_grid_idx", lambda *_: None)
                patch.setattr(
                    interpreter_builder, "set_grid_dim", lambda *_: setattr(interpreter_builder, "grid_dim", grid)
                )
                launch(executor, *arguments, **options)

        launch = GridExecutor.__call__
        monkeypatch.setattr(GridExecutor, "__call__", run_last_program)
    ops, tiles = triton_ops, 2**31 // (64 * 1024) + 1
    x, small = torch.randn(1, 1024).half().to(ops.device), ops.pack([torch.randn(64, 1024)], "float16")
    huge = replace(small, outputs=64 * tiles, pieces=(replace(grown(small, tiles), rows=64 * tiles),))
    result = multiply(x, huge, None, torch.float32)[:, -64:]
    torch.testing.assert_close(result, x.float() @ small.rows(torch.arange(64, device=ops.device)).T, rtol=0, atol=1e-3)

    del huge
    logits = untouched(ops.device, 2**31 // 2**17 + 1, 2**17, dtype=torch.float32)
    logits[-1] = 0
    logits[-1, -5] = 1
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    best = best_choices(logits, [RowSamplingParams()] * len(logits), 1)[-1]
    assert 2**31 - 1 - int(best) % 2**31 == 2**17 - 5


def test_every_launch_is_made_with_the_back_ends_own_gpu_current(triton_ops, monkeypatch):
    """The engine's thread starts on GPU 0, whichever the models were loaded on."""
    from forerun.ops.cuda.multiply import _multiply

    ops, text, current, launches = triton_ops, LongText(130, torch.float16), [], []
    matrix, x = ops.pack([torch.ones(4, 4)], "float16"), torch.ones(1, 4, device=ops.device)
    layer, kind = text.layer(ops), Convolution(4, 2)
    states = ops.new_states(kind, 1, 1, 0)

    @contextmanager
    def device(which):
        current.append(str(which))
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(type(_multiply), "run", lambda *_, **__: launches.append(current[-1:]))
    monkeypatch.setattr("forerun.ops.cuda.backend.upload", lambda array, device: torch.from_numpy(array))
    qkv, batch = text.rows(1).to(ops.device), build_batch([Segment(text.table, 130, [0])], ops.device)
    ops.device = torch.device("cuda:1")
    layer.replay.run([qkv], batch, layer.state), ops.linear(x, matrix), ops.sample(x, [RowSamplingParams()])
    ops.move(layer.state.pages[text.kind], [1], [0]), ops.advance(kind, states, StateSlots(0), 1, [0])
    assert launches == [["cuda:1"]] * 8
