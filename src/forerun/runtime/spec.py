"""A model before its weights are read: its programs, and the sizes that are counted from them."""

import copy
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.readers import StoredFormats, stored_formats
from forerun.config.model_fields import Fields
from forerun.errors import InputError, ModelError
from forerun.families import Family, read_family
from forerun.ops.base import Ops, PackedBytes
from forerun.ops.blocks import ROUNDED, BlockFormat
from forerun.ops.operations import Attend, MatMul, Recur, RoPE, Select
from forerun.ops.parameters import Matrix, Part
from forerun.ops.recording import Recording, Weights
from forerun.ops.spans import CannotSplit, Rank
from forerun.ops.state import KeyValues, Recurrent
from forerun.ops.types import HEAD_SCALE_BYTES, QUANTIZATION_GROUP, WEIGHT_BYTES, Storage
from forerun.paging.layout import PAGE_SLOTS
from forerun.step import MAX_GUESSES

_BITS: dict[Storage, int] = {"int8": 8, "int5": 5, "int4": 4}
_MOST_RANKS = 128  # that a refusal suggests


class Storages(NamedTuple):
    """How each role of matrix is kept."""

    layer: Storage
    table: Storage
    router: Storage

    @classmethod
    def of(cls, dtype: Storage, quantization: Storage | None = None) -> "Storages":
        """The embeddings and the output layer, whose errors reach the logits undamped, keep at least eight bits."""
        layer = quantization or dtype
        return cls(layer, "int8" if layer == "int4" else layer, dtype)

    def of_matrix(self, matrix: Matrix) -> Storage:
        return self.table if matrix.role == "precise" else getattr(self, matrix.role)

    def keeps(self, form: BlockFormat, matrix: Matrix, part: Part) -> bool:
        """A quantized part stays as it is, unless it has more bits than were asked for or a rank cuts a group."""
        start = part.columns.start if part.columns else 0
        return form.bits <= _BITS.get(self.of_matrix(matrix), form.bits) and start % QUANTIZATION_GROUP == 0


class ModelSpec:
    """One rank's part, which by default is the whole. The four sizes are always the whole model's."""

    def __init__(self, family: Family, rank: Rank = Rank(), formats: StoredFormats | None = None) -> None:  # noqa: B008
        self._family = family
        self._formats = formats
        self.rank = rank
        self.packed_bytes: PackedBytes = Ops.packed_bytes
        """Counts the weights' memory in the layout of some back end."""
        self.family = family.name
        self.vocab_size, self.hidden_size = family.vocab_size, family.hidden_size
        self.layers, self.context = family.layers, family.context
        self.dtype: Storage = family.dtype
        """How the checkpoint stores its weights."""
        self.unused = family.unused
        recording = Recording(rank)
        self.body, self.head = recording.programs(family.forward(Weights(recording)))
        """From the tokens to the last hidden state, and from there to the logits."""
        assert recording.embeddings is not None and recording.taps == self.layers + 1
        self.embeddings = recording.embeddings
        *_, last = (operation for operation in self.head.operations if isinstance(operation, MatMul))
        self.output = last.matrix
        self.last_norm = last.norm
        """All that lies between the last hidden state and the output layer. None if that mixes residual streams."""
        self.tap_width = self.body.output.width
        """Of a hidden state between two layers: `hidden_size` for each residual stream."""
        windows = {kind.window for kind in self.body.state if isinstance(kind, KeyValues) and kind.window}
        if len(windows) > 1:
            raise ModelError(f"The model's layers have {len(windows)} sizes of window, and Forerun supports one.")
        self.window = windows.pop() if windows else None
        borders = {op.rotary.short_context for op in self.body.operations if isinstance(op, RoPE)} - {None}
        if len(borders) > 1 or (borders and self.state_bytes):
            raise ModelError("Forerun supports LongRoPE with one original context, and without recurrent layers.")
        self.short_context = borders.pop() if borders else None
        """Under LongRoPE, the length past which a text's keys are all turned by other frequencies."""

    def part(self, index: int, ranks: int) -> "ModelSpec":
        if Rank(index, ranks) == self.rank:
            return self
        return ModelSpec(self._family, Rank(index, ranks), self._formats).on_backend(self.packed_bytes)

    def on_backend(self, packed_bytes: PackedBytes) -> "ModelSpec":
        spec = copy.copy(self)
        spec.packed_bytes = packed_bytes
        return spec

    @property
    def formats(self) -> set[BlockFormat]:
        """Those in which the checkpoint has matrices that are quantized already."""
        return {form for matrix in self._matrices() for form in self._forms(matrix) if form}

    @property
    def definition(self) -> Family:
        """For a drafter that is made of the same layers."""
        return self._family

    @property
    def has_experts(self) -> bool:
        return any(matrix.experts for matrix, _ in self.body.multiplied())

    @property
    def pass_flops(self) -> int:
        """Arithmetic of the layers for one row, without attention over the context or the output layer."""
        recurrences = sum(7 * op.kind.state_floats for op in self.body.operations if isinstance(op, Recur))
        return round(2 * sum(matrix.size * share for matrix, share in self.body.multiplied())) + recurrences

    @property
    def attention_flops(self) -> int:
        """Arithmetic of one row on one token of its context, which every layer sees."""
        return sum(self.attention_cost("float32", sliding)[1] for sliding in (False, True))

    def attention_cost(self, dtype: Storage, sliding: bool) -> tuple[float, int]:
        """The bytes read, and one row's arithmetic, for each token that the sliding or the other layers see.

        Under an indexer, only its own reading of keys goes on growing with the context.
        """
        read, used = 0.0, 0
        for op in self.body.operations:
            if isinstance(op, Attend | Select) and bool(op.kind.window) == sliding:
                halves = (
                    1 if isinstance(op, Select) else 0 if op.last or op.selection else 2
                )  # the keys, and the values
                read, used = read + halves * _token_bytes(op.kind, dtype) / 2, used + halves * 2 * op.queries.width
        return read, used

    def weight_bytes(self, storage: Storage) -> int:
        """Memory for the matrices. Norms, biases and the C++ core's padding add a little."""
        storages = self._storages(storage)
        return sum(self._bytes(matrix, storages) for matrix in self._matrices())

    def pass_bytes(self, storage: Storage, rows: int = 1) -> int:
        """The weights that a pass reads, if its rows choose their experts independently."""
        storages, multiplied = self._storages(storage), self.body.multiplied(rows) + self.head.multiplied()
        return round(sum(self._bytes(matrix, storages) * share for matrix, share in multiplied))

    def page_bytes(self, dtype: Storage, sliding: bool | None = None) -> int:
        """Memory for one page of keys and values: in all layers, in the sliding ones, or in the others."""
        kinds = [(kind, layers) for kind, layers in self.body.state.items() if isinstance(kind, KeyValues)]
        chosen = (layers * _token_bytes(kind, dtype) for kind, layers in kinds if sliding in (None, bool(kind.window)))
        return round(PAGE_SLOTS * sum(chosen))

    @property
    def state_bytes(self) -> int:
        """Memory for the recurrent state of one text."""
        return sum(4 * layers * kind.state_floats for kind, layers in self._recurrent())

    @property
    def record_bytes(self) -> int:
        """What a running sequence needs beside that, for the guesses of a tree."""
        return sum(4 * layers * MAX_GUESSES * kind.record_floats for kind, layers in self._recurrent())

    def _storages(self, storage: Storage) -> Storages:
        """A type of floats holds for the routers too."""
        return Storages.of(self.dtype if storage in _BITS else storage, storage)

    def _matrices(self) -> Iterator[Matrix]:
        parameters = (*self.body.parameters, *self.head.parameters)
        return (each for each in parameters if isinstance(each, Matrix) and not each.tied_to)

    def _forms(self, matrix: Matrix) -> Sequence[BlockFormat | None]:
        return self._formats(matrix.tied_to or matrix) if self._formats else [None] * len(matrix.parts)

    def _bytes(self, matrix: Matrix, storages: Storages) -> int:
        storage = storages.of_matrix(matrix)
        parts = [
            (part.height, form if form and storages.keeps(form, matrix, part) else ROUNDED.get(storage))
            for part, form in zip(matrix.parts, self._forms(matrix), strict=True)
        ]
        sizes = (
            self.packed_bytes(sum(height for height, _ in run), matrix.inputs, form, storage)
            for form, run in groupby(parts, key=itemgetter(1))
        )
        return round(sum(sizes) * max(matrix.experts, 1))

    def _recurrent(self) -> Iterator[tuple[Recurrent, int]]:
        return ((kind, layers) for kind, layers in self.body.state.items() if not isinstance(kind, KeyValues))


def read_spec(checkpoint: Checkpoint) -> ModelSpec:
    """Needs no weights. Refuses a config that we cannot run."""
    family = read_family(checkpoint.name, Fields(checkpoint.config, checkpoint.config_origin))
    return ModelSpec(family, formats=stored_formats(checkpoint))


def check_split(name: str, spec: ModelSpec, ranks: int, setting: str) -> None:
    """Refuse a number of ranks among which the model cannot be divided."""

    def obstacle(count: int) -> str | None:
        try:
            spec.part(0, count)
        except CannotSplit as error:
            return str(error)
        return None

    if cause := obstacle(ranks):
        counts = ", ".join(str(count) for count in range(1, _MOST_RANKS + 1) if not obstacle(count))
        raise InputError(
            f"{setting} is {ranks}, which does not divide {cause} of {name}. It can be split among {counts} ranks."
        )


def matrix_bytes(weights: int, storage: Storage) -> int:
    return round(weights * WEIGHT_BYTES[storage])


def _token_bytes(kind: KeyValues, dtype: Storage) -> float:
    head = kind.head_dim + HEAD_SCALE_BYTES if dtype == "int8" else kind.head_dim * WEIGHT_BYTES[dtype]
    return 2 * kind.kv_heads * head
