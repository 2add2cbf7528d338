"""Gives a program's parameters their weights, holding one matrix of the checkpoint at a time."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from forerun.checkpoints.cache.weights import Packed, WeightCache
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.dummy import BlankTensors, RandomTensors
from forerun.checkpoints.readers import open_tensors
from forerun.checkpoints.tensors import TensorSource
from forerun.errors import ModelError
from forerun.ops.base import MappingOps, Ops
from forerun.ops.blocks import MatrixPart, QuantizedMatrix, widened
from forerun.ops.parameters import Matrix, Ngrams, NgramTable, Parameters, Part, Vector
from forerun.ops.types import Linear, Storage
from forerun.runtime.model import Model
from forerun.runtime.spec import ModelSpec, Storages, read_spec


def load_model(checkpoint: Checkpoint, ops: Ops, dtype: Storage, quantization: Storage | None = None) -> Model:
    spec = read_spec(checkpoint)
    return Model(spec, ops, load_parameters(checkpoint, spec, ops, Storages.of(dtype, quantization)))


def load_parameters(checkpoint: Checkpoint, spec: ModelSpec, ops: Ops, storages: Storages) -> Parameters:
    """Fetch the weights if need be, and pack the part of them that `spec` names, unless an earlier start has."""
    dtype = getattr(torch, storages.router)
    if checkpoint.dummy:
        return _Packer(RandomTensors(dtype, ops.device), ops, storages).load(spec)
    checkpoint.fetch_weights()
    cache = WeightCache(checkpoint, _matrices_of(spec), ops, storages) if isinstance(ops, MappingOps) else None
    source = open_tensors(checkpoint, dtype)
    packer = _Packer(source, ops, storages)
    ngrams, vectors = packer.ngrams(spec), packer.vectors(spec)
    source.check_ahead(_matrices_of(spec))
    found = cache.find() if cache else None
    source.used |= found.used if found else set()
    matrices = found.matrices if found else packer.matrices(spec)
    source.check_all_used(spec.unused)
    if cache and not found and cache.keep(Packed(matrices, source.used)):
        del matrices  # the file's memory, which other processes share, takes their place
        found = cache.find()
        matrices = found.matrices if found else packer.matrices(spec)
    return Parameters(matrices, vectors, ngrams)


def stand_in(spec: ModelSpec, ops: Ops, storages: Storages, device: torch.device) -> Model:
    """A model that needs no files and little memory: matrices of one shape share weights, drawn on `device`."""
    return Model(spec, ops, _SharingPacker(RandomTensors(getattr(torch, spec.dtype), device), ops, storages).load(spec))


def blank_stand_in(spec: ModelSpec, ops: Ops, storages: Storages) -> Model:
    """One that allocates what the real model's passes do, but only for token 0 at position 0.

    Its weights are zeros that take no memory until they are packed, and a table that is only looked up has one row.
    """
    packer = _SharingPacker(BlankTensors(), ops, storages)
    multiplied = {matrix for program in (spec.body, spec.head) for matrix, _ in program.multiplied()}
    matrices = {}
    for matrix in _matrices_of(spec):
        first_row = replace(matrix, parts=(replace(matrix.parts[0], rows=(range(1),)),))
        matrices[matrix] = packer._matrix(matrix if matrix in multiplied else first_row)
    return Model(spec, ops, Parameters(matrices, packer.vectors(spec), packer.ngrams(spec)))


def _matrices_of(spec: ModelSpec) -> list[Matrix]:
    return [each for each in (*spec.body.parameters, *spec.head.parameters) if isinstance(each, Matrix)]


class _Packer:
    def __init__(self, source: TensorSource, ops: Ops, storages: Storages) -> None:
        self._source = source
        self._ops = ops
        self._storages = storages

    def load(self, spec: ModelSpec) -> Parameters:
        return Parameters(self.matrices(spec), self.vectors(spec), self.ngrams(spec))

    def matrices(self, spec: ModelSpec) -> dict[Matrix, Linear]:
        embeddings, output = spec.embeddings, spec.output
        tied = output.tied_to and self._source.tie(embeddings.parts[0].name, output.parts[0].name)
        # The tables are the largest tensors, and reading them adds least to the peak before the rest is in.
        matrices = {embeddings: self._matrix(embeddings)}
        matrices[output] = matrices[embeddings] if tied else self._matrix(output)
        return matrices | {matrix: self._matrix(matrix) for matrix in _matrices_of(spec) if matrix not in matrices}

    def vectors(self, spec: ModelSpec) -> dict[Vector, Tensor]:
        vectors = (each for each in (*spec.body.parameters, *spec.head.parameters) if isinstance(each, Vector))
        return {vector: vector.prepared(self._vector([vector.part])).to(self._ops.device) for vector in vectors}

    def ngrams(self, spec: ModelSpec) -> dict[NgramTable, Ngrams]:
        return {each.table: self._source.ngrams(each.table) for each in spec.body.ngram_embeddings}

    def _matrix(self, matrix: Matrix) -> Linear:
        if not matrix.experts:
            return self._pack(matrix, 0)
        return self._ops.stack([self._pack(matrix, expert) for expert in range(matrix.experts)])

    def _pack(self, matrix: Matrix, expert: int) -> Linear:
        parts = matrix.parts_of(expert)
        pieces: list[MatrixPart] = []
        for part, whole in zip(parts, self._source.read(parts), strict=True):
            own = self._own_columns(whole, matrix, part)
            pieces += [own[rows.start : rows.stop] for rows in part.rows]
        bias = self._vector(matrix.parts_of(expert, biases=True)) if matrix.biases else None
        storage = self._storages.of_matrix(matrix)
        try:
            return self._ops.pack(pieces, storage, bias if matrix.adds_bias else None, matrix.activation)
        except ModelError as error:
            raise ModelError(f"Cannot load {' and '.join(part.name for part in parts)}. {error}") from None

    def _own_columns(self, whole: MatrixPart, matrix: Matrix, part: Part) -> MatrixPart:
        columns = part.columns or range(whole.shape[1])
        if isinstance(whole, QuantizedMatrix):
            is_cut = len(columns) < whole.shape[1]
            if self._storages.keeps(whole.format, matrix, part) and (not is_cut or whole.can_cut(columns.start)):
                return whole.columns(columns.start, columns.stop)
            whole = whole.dequantize()
        return whole[:, columns.start : columns.stop]

    def _vector(self, parts: Sequence[Part]) -> Tensor:
        wholes = zip(parts, widened(self._source.read(parts), torch.float32), strict=True)
        return torch.cat([whole[rows.start : rows.stop] for part, whole in wholes for rows in part.rows]).float()


def pack_parameters(named: Sequence[Matrix | Vector], source: TensorSource, ops: Ops, storages: Storages) -> Parameters:
    """For programs that are no whole model. Matrices with the same contents are packed once."""
    packer, matrices = _Packer(source, ops, storages), [each for each in named if isinstance(each, Matrix)]
    packed = {contents: packer._matrix(matrix) for contents, matrix in {m.contents: m for m in matrices}.items()}
    vectors = {v: v.prepared(packer._vector([v.part])).to(ops.device) for v in named if isinstance(v, Vector)}
    return Parameters({matrix: packed[matrix.contents] for matrix in matrices}, vectors)


class _SharingPacker(_Packer):
    def __init__(self, source: TensorSource, ops: Ops, storages: Storages) -> None:
        super().__init__(source, ops, storages)
        self._packed: dict[object, Linear] = {}

    def _matrix(self, matrix: Matrix) -> Linear:
        shape = matrix.rows, matrix.inputs, bool(matrix.biases), matrix.activation, matrix.role, matrix.experts
        if shape not in self._packed:
            self._packed[shape] = super()._matrix(matrix)
        return self._packed[shape]
