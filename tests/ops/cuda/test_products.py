"""A product's bits depend neither on its tile nor on whether its weights are packed."""

import pytest
import torch

from forerun.errors import ModelError
from forerun.ops.blocks import BlockFormat, widened
from tests.gpu import HAS_GPU
from tests.ops.formats import FORMATS, random_matrix
from tests.ops.programs import Bound, record

pytest.importorskip("triton")

from forerun.ops.cuda import agreement, multiply
from forerun.ops.cuda.experts import mix_experts
from forerun.ops.cuda.tiles import TILES, choose_tile

pytestmark = pytest.mark.triton
FLOATS = ["float16", "bfloat16"] if HAS_GPU else ["float16"]


def with_every_tile(ops, matrix, rows):
    x, residual = torch.randn(rows, matrix.inputs), torch.randn(rows, matrix.outputs).to(ops.device)
    x = x.to(ops.device, matrix.operand)
    return [multiply.multiply(x, matrix, residual, torch.float32, tile) for tile in multiply.possible_tiles(matrix)]


def mixture(ops, ups, downs, x, chosen, tile=None):
    routing = torch.cat([chosen, torch.full(chosen.shape, 0.5)], dim=1).to(ops.device)
    up, down = ops.stack(ups), ops.stack(downs)
    return mix_experts(x.to(ops.device, up.operand), routing, up, down, None, torch.float32, tile)


@pytest.mark.parametrize("storage", [*FLOATS, "int4"])
@pytest.mark.parametrize(("inputs", "outputs", "rows", "tiles"), [(1600, 6, 34, 3), (130, 134, 67, 4)])
def test_a_row_has_the_same_bits_with_every_tile(triton_ops, storage, inputs, outputs, rows, tiles):
    """The first matrix has three splits of unequal length. The second has three bands, and a tile may take two."""
    matrix = triton_ops.pack([torch.randn(outputs, inputs)], storage, torch.randn(outputs), "swiglu")
    first, *others = with_every_tile(triton_ops, matrix, rows)
    assert [torch.equal(first, other) for other in others] == [True] * (tiles - 1)


def test_programs_in_any_order_cover_a_product_of_many_tiles(triton_ops):
    x, weights = (torch.randint(-9, 9, (rows, 16)).float() for rows in (300, 70))
    result = triton_ops.linear(x.to(triton_ops.device), triton_ops.pack([weights], "float16"))
    assert torch.equal(result.cpu(), x @ weights.T)


def test_a_rows_mixture_has_the_same_bits_with_every_tile(triton_ops):
    ups = [triton_ops.pack([torch.randn(48, 100) / 8], "float16", torch.randn(48), "swiglu") for _ in range(2)]
    downs = [triton_ops.pack([torch.randn(70, 24)], "float16", torch.randn(70)) for _ in range(2)]
    x, chosen = torch.randn(70, 100), (torch.arange(70)[:, None] % 20 == 0).float()
    first, *others = (mixture(triton_ops, ups, downs, x, chosen, tile) for tile in TILES[:3])
    assert [torch.equal(first, other) for other in others] == [True, True]


@pytest.mark.parametrize(
    ("rows", "outputs", "tile"),
    [(32, 28672, "32x64"), (64, 4096, "64x64"), (128, 4096, "64x64"), (128, 28672, "128x128"), (8192, 4096, "256x128")],
)
def test_a_pass_takes_the_largest_tile_that_its_rows_and_the_gpu_fill(rows, outputs, tile):
    assert str(choose_tile(TILES, rows, outputs)) == tile


def test_a_tile_that_sums_otherwise_on_this_card_is_never_taken(triton_ops, monkeypatch, caplog):
    launch, taken = multiply._multiply.run, []

    def reversing(x, fields, *arguments, **options):
        """With 64 rows, it takes the same inputs from last to first."""
        taken.append(options["ROWS"])
        if options["ROWS"] == 64:
            x, fields = x.flip(1), fields._replace(body=fields.body.flip(3))
        launch(x, fields, *arguments, **options)

    monkeypatch.setattr(multiply._multiply, "run", reversing)
    triton_ops.agreement = agreement.Agreement(triton_ops.device, compares=True)
    program = record(lambda weights, x: weights.linear(x, "matrix", 8), 128)
    layer, _ = Bound(triton_ops, program, "float16"), Bound(triton_ops, program, "float16")
    assert taken == [32, 64, 128]
    assert "tile 64x64, since it gives other bits" in caplog.text
    assert [tile.rows for tile, fault in triton_ops.agreement.faults.items() if not fault] == [128]
    layer(layer.random_rows(64))
    assert taken[3:] == [32]


def test_passes_take_the_tiles_that_agree(triton_ops, monkeypatch):
    def forward(weights, x):
        return weights.experts(x, weights.route(x, "router", 2, 1), 16, "swiglu")

    monkeypatch.setattr(agreement, "_ROWS", 3)
    triton_ops.agreement = agreement.Agreement(triton_ops.device, compares=True)
    layer, taken = Bound(triton_ops, record(forward, 16), "float16"), []
    monkeypatch.setattr(multiply._multiply_grouped, "run", lambda *_, **options: taken.append(options["ROWS"]))
    layer(layer.random_rows(2)), layer(layer.random_rows(100))
    assert taken == [32, 32, 64, 64]


@pytest.mark.parametrize("name", FORMATS)
def test_packed_weights_keep_their_values_and_give_the_bits_of_widened_ones(triton_ops, name):
    ops, matrix = triton_ops, random_matrix(FORMATS[name], 67, 300)
    which, x = torch.tensor([66, 0, 33, 7]), torch.randn(2, 300)
    for storage in FLOATS:
        packed, wide = (ops.pack([each], storage) for each in (matrix, matrix.dequantize()))
        operand = x.to(ops.device, packed.operand)
        ours = multiply.multiply(operand, packed, None, torch.float32, TILES[2])
        assert torch.equal(ours, multiply.multiply(operand, wide, None, torch.float32, TILES[2]))
    assert torch.equal(ops.embed(packed, which.to(ops.device)).cpu(), matrix.dequantize()[which])


@pytest.mark.parametrize("form", [FORMATS["Q5_K"], BlockFormat(6, 96, zero=20)], ids=["Q5_K", "blocks of 96"])
def test_float32_multiplies_by_the_exact_values(triton_ops, form):
    matrix = random_matrix(form, 5, 128)
    result = triton_ops.linear(torch.eye(128)[96:].to(triton_ops.device), triton_ops.pack([matrix], "float32"))
    assert torch.equal(result.cpu(), matrix.dequantize().T[96:])


def mixed_parts():
    scattered = random_matrix(FORMATS["AWQ"], 9, 160, scattered=True)
    return [random_matrix(FORMATS["Q4_K"], 6, 160), scattered, torch.randn(5, 160) / 12]


@pytest.mark.parametrize("activation", ["none", "swiglu"])
def test_parts_may_differ_in_format_and_in_the_order_of_their_inputs(triton_ops, activation):
    ops, parts, bias, x = triton_ops, mixed_parts(), torch.randn(20), torch.randn(3, 160).to(triton_ops.device)
    packed, wide = (ops.pack(each, "float16", bias, activation) for each in (parts, widened(parts, torch.float32)))
    torch.testing.assert_close(ops.linear(x, packed), ops.linear(x, wide), rtol=0, atol=1e-4)
    rows = ops.embed(packed, torch.arange(15, device=ops.device))
    assert torch.equal(rows.cpu(), torch.cat(widened(parts[:2], torch.float32)))


@pytest.mark.parametrize("second", ["MXFP4", "Q8_0"])
def test_experts_stay_packed_unless_they_differ_in_format(triton_ops, caplog, second):
    def halves(name):
        return [random_matrix(FORMATS[name], 8, 64), random_matrix(FORMATS["W4A16"], 8, 64, scattered=True)]

    ops, x, chosen = triton_ops, torch.randn(2, 64), torch.tensor([[1.0, 0], [0, 1]])
    experts = [(halves(name), torch.randn(16)) for name in ("MXFP4", second)]
    downs = [ops.pack([torch.randn(8, 8)], "float16")] * 2
    packed = [ops.pack(parts, "float16", bias, "swiglu") for parts, bias in experts]
    wide = [ops.pack(widened(parts, torch.float32), "float16", bias, "swiglu") for parts, bias in experts]
    ours, theirs = (mixture(ops, ups, downs, x, chosen) for ups in (packed, wide))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-2)
    assert ("differ in format" in caplog.text) == (second != "MXFP4")


@pytest.mark.parametrize(("name", "field", "value"), [("Q4_0", "scales", torch.inf), ("FP8", "codes", 255)])
def test_a_damaged_block_is_refused(triton_ops, name, field, value):
    matrix = random_matrix(FORMATS[name], 4, 64)
    getattr(matrix, field)[3, -1] = value
    with pytest.raises(ModelError, match="may be damaged"):
        triton_ops.pack([matrix], "float16")
