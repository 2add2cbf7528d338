"""What the contract tests are too small to reach: splits, long contexts and huge offsets."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from forerun.ops.noise import noise_key
from forerun.ops.reference import ReferenceOps
from forerun.ops.types import Attention, Draw, Rotary
from forerun.runtime.batch import Guess, Segment, build_batch
from tests.gpu import HAS_GPU

pytestmark = pytest.mark.triton
reference = ReferenceOps()
DIM = 16


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def attend(ops, qkv, attention, pages, *segments):
    batch = build_batch(segments, ops.device)
    if attention.rotary:
        attention = replace(attention, rotary=Rotary(attention.rotary.frequencies.to(ops.device)))
    return ops.attend(qkv.to(ops.device, copy=True), attention, pages, 0, batch).cpu()


class LongText:
    """A cache that holds a random text in shuffled pages, and NaN in every other slot."""

    def __init__(self, length, dtype, window=None, heads=3):
        self.attention = Attention(heads, 1, DIM, DIM**-0.5, Rotary(100 ** -torch.linspace(0, 1, DIM // 2)), window)
        self.table = torch.randperm(length // 16 + 6).tolist()
        self.stored = torch.randn(2, len(self.table) * 16, DIM).to(dtype)
        self.stored[:, length:] = torch.nan

    def cache(self, ops):
        pages = ops.new_pages(1, len(self.table), 1, DIM, self.stored.dtype)
        for kept, stored in zip((pages.keys, pages.values), self.stored, strict=True):
            kept[0, self.table, 0] = stored.view(-1, 16, DIM).to(ops.device)
        return pages

    def rows(self, count):
        return torch.randn(count, (self.attention.heads + 2) * DIM)


@pytest.mark.parametrize(
    ("length", "dtype", "window"),
    [(1210, torch.float32, None), (1210, torch.float16, 200), (315, torch.float16, None), (315, torch.bfloat16, None)],
    ids=str,
)
def test_attention_over_a_long_text_matches_the_reference(triton_ops, length, dtype, window):
    text = LongText(length, dtype, window, heads=13)  # tiles of four rows
    segments = [Segment(text.table[-1:], 0, [0]), Segment(text.table, length, [0] * 4, [Guess(0, 1), Guess(0, 2)])]
    qkv = text.rows(7)
    ours, theirs = (attend(ops, qkv, text.attention, text.cache(ops), *segments) for ops in (triton_ops, reference))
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
    nodes = attend(triton_ops, qkv, text.attention, text.cache(triton_ops), tree)
    pages = text.cache(triton_ops)
    for depth, row in enumerate([0, 2, 3, 5]):
        plain = attend(triton_ops, qkv[row, None], text.attention, pages, Segment(text.table, length + depth, [0]))
        assert torch.equal(plain[0], nodes[row])


@pytest.mark.parametrize(("storage", "activation"), [("float16", "swiglu"), ("int4", "none"), ("bfloat16", "none")])
def test_a_product_that_is_split_along_its_inputs_is_right_and_keeps_a_rows_bits(triton_ops, storage, activation):
    ops, inputs = triton_ops, 1100
    weights = ([torch.randn(20, inputs) / inputs**0.5 for _ in range(2)], storage, torch.randn(40), activation)
    x, matrix = torch.randn(33, inputs), ops.pack(*weights)
    residual = torch.randn(33, matrix.outputs)
    expected = reference.linear(x, reference.pack(*weights), add_to=residual.clone())
    result = ops.linear(x.to(ops.device), matrix, add_to=residual.to(ops.device, copy=True))
    torch.testing.assert_close(result.cpu(), expected, rtol=0, atol=3e-2 if storage == "bfloat16" else 5e-3)
    alone = ops.linear(x[20:21].to(ops.device), matrix, add_to=residual[20:21].to(ops.device))
    assert torch.equal(alone[0], result[20])


def test_an_activation_beyond_float16_saturates_in_a_quantized_product(triton_ops):
    x = torch.tensor([[1e6, 0.0]], device=triton_ops.device)
    assert triton_ops.linear(x, triton_ops.pack([torch.ones(1, 2)], "int4")).item() == 65504


def test_choices_are_merged_across_stretches_of_the_vocabulary(triton_ops):
    logits = torch.randn(3, 4200) * 3 - 20
    logits[0, [7, 4199, 2048]] = torch.tensor([-0.0, 0.0, 0.0])
    logits[2, 4100] = torch.nan
    draws = [Draw(), Draw(1.5, top_p=0.9, key=noise_key(1, 2, 3)), Draw()]
    ours, theirs = triton_ops.choose(logits.to(triton_ops.device), draws, 12), reference.choose(logits, draws, 12)
    assert [[token for token, _ in row] for row in ours] == [[token for token, _ in row] for row in theirs]
    assert [token for token, _ in ours[0][:3]] == [7, 2048, 4199]


def untouched(device, *shape, dtype=torch.float16):
    """Gigabytes that cost nothing on a CPU, since only the pages that are used are ever mapped."""
    try:
        return torch.empty(shape, dtype=dtype, device=device)
    except RuntimeError:
        pytest.skip("needs 9 GB of address space")


def test_the_cache_is_addressed_past_two_to_the_31_elements(triton_ops):
    ops, count = triton_ops, 2**31 // (16 * DIM) + 20
    text = LongText(130, torch.float16)
    small = text.cache(ops)
    huge = replace(small, **{name: untouched(ops.device, 1, count, 1, 16, DIM) for name in ("keys", "values")})
    shift, qkv = count - len(text.table), text.rows(1)
    huge.keys[:, shift:], huge.values[:, shift:] = small.keys, small.values
    expected = attend(ops, qkv, text.attention, small, Segment(text.table, 130, [0]))
    result = attend(ops, qkv, text.attention, huge, Segment([page + shift for page in text.table], 130, [0]))
    assert torch.equal(result, expected)
    page = text.table[0] + shift
    ops.move(huge, [page * 16 + 1], [page * 16])
    assert torch.equal(huge.values[0, page, 0, 0].cpu(), text.stored[1, 1])


def test_weights_and_logits_are_addressed_past_two_to_the_31_elements(triton_ops, monkeypatch):
    from forerun.ops.cuda.choose import best_choices
    from forerun.ops.cuda.multiply import multiply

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
    huge = replace(small, outputs=64 * tiles, values=untouched(ops.device, tiles, *small.values.shape[1:]))
    huge.values[-1] = small.values[0]
    result = multiply(x, huge, torch.zeros(1, huge.outputs, device=ops.device))[:, -64:]
    torch.testing.assert_close(result, x.float() @ small.rows(torch.arange(64, device=ops.device)).T, rtol=0, atol=1e-3)

    del huge
    logits = untouched(ops.device, 2**31 // 2**17 + 1, 2**17, dtype=torch.float32)
    logits[-1] = 0
    logits[-1, -5] = 1
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    best = best_choices(logits, [Draw()] * len(logits), 1)[-1]
    assert 2**31 - 1 - int(best) % 2**31 == 2**17 - 5


def test_every_launch_is_made_with_the_back_ends_own_gpu_current(triton_ops, monkeypatch):
    """The engine's thread starts on GPU 0, whichever the models were loaded on."""
    from forerun.ops.cuda.multiply import _multiply

    ops, text, current, launches = triton_ops, LongText(130, torch.float16), [], []
    matrix, pages, x = ops.pack([torch.ones(4, 4)], "float16"), text.cache(ops), torch.ones(1, 4, device=ops.device)
    qkv, batch = text.rows(1).to(ops.device), build_batch([Segment(text.table, 130, [0])], ops.device)

    @contextmanager
    def device(which):
        current.append(str(which))
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(type(_multiply), "run", lambda *_, **__: launches.append(current[-1:]))
    second = type(ops)("cuda:1")
    second.linear(x, matrix), second.attend(qkv, text.attention, pages, 0, batch)
    second.move(pages, [1], [0]), second.choose(x, [Draw()])
    assert launches == [["cuda:1"]] * 7
