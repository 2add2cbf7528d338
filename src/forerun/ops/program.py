"""A forward pass as plain data, and what can be counted from it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from forerun.ops.operations import (
    Columns,
    Combine,
    Convolve,
    EmbedNgrams,
    Experts,
    MatMul,
    Norm,
    Normalize,
    Operation,
    Recur,
    Store,
    SumRanks,
    Tap,
    operands,
    result,
)
from forerun.ops.parameters import Matrix, Vector
from forerun.ops.state import Kind


@dataclass(frozen=True, eq=False)
class Program:
    """Within its layers, only the tapped value and what was made before the first tap may pass from one to the next."""

    operations: tuple[Operation, ...]
    output: Columns
    inputs: tuple[Columns, ...] = ()

    @cached_property
    def taps(self) -> dict[int, tuple[int, Columns]]:
        """For each count of layers, the place of its tap among the operations, and the value there."""
        return {op.layers: (place, op.x) for place, op in enumerate(self.operations) if isinstance(op, Tap)}

    @cached_property
    def parameters(self) -> list[Matrix | Vector]:
        """In the order of their first use."""
        fields = [value for operation in self.operations for value in vars(operation).values()]
        nested = [part for field in fields for part in (vars(field).values() if isinstance(field, Norm) else [field])]
        return list(dict.fromkeys(value for value in nested if isinstance(value, Matrix | Vector)))

    @cached_property
    def state(self) -> dict[Kind, int]:
        """How many layers keep each kind of state."""
        keeping = (op for op in self.operations if isinstance(op, Store | Convolve | Recur | EmbedNgrams))
        return dict(Counter(kind for kind, _ in dict.fromkeys((op.kind, op.layer) for op in keeping)))

    @cached_property
    def ngram_embeddings(self) -> list[EmbedNgrams]:
        return [operation for operation in self.operations if isinstance(operation, EmbedNgrams)]

    @cached_property
    def last_uses(self) -> list[list[int]]:
        """For each operation, the buffers that nothing needs after it."""
        last = {}
        for place, operation in enumerate(self.operations):
            for value in (*operands(operation), result(operation)):
                if value is not None and value.buffer != self.output.buffer:
                    last[value.buffer] = place
        buffers: list[list[int]] = [[] for _ in self.operations]
        for buffer, place in last.items():
            buffers[place].append(buffer)
        return buffers

    def multiplied(self, rows: int = 1, layers: range | None = None) -> list[tuple[Matrix, float]]:
        """Each matrix that a pass multiplies, and the share of it that is read if the rows choose independently."""
        within = slice(None) if layers is None else slice(self.taps[layers.start][0], self.taps[layers.stop][0])
        shares = []
        for operation in self.operations[within]:
            if isinstance(operation, MatMul):
                shares.append((operation.matrix, 1.0))
            elif isinstance(operation, Experts):
                share = 1 - (1 - operation.count / operation.up.experts) ** rows
                shares += [(operation.up, share), (operation.down, share)]
        return shares


def fused(operations: Sequence[Operation], output: Columns, inputs: tuple[Columns, ...] = ()) -> Program:
    """Moves a norm into the product that alone reads it, and a residual sum into the end of its branch.

    A gated activation is not found here. The family states it, because it decides how the matrix is packed.
    """
    uses = Counter(value.buffer for value in (output, *(value for op in operations for value in operands(op))))
    kept: dict[int, Operation] = {}  # by their places in `operations`
    made: dict[int, int] = {}  # for each buffer, the place of its operation

    def sole_maker(value: Columns) -> Operation | None:
        maker = kept.get(made.get(value.buffer, -1))
        return maker if maker and uses[value.buffer] == 1 and result(maker) == value else None

    for place, operation in enumerate(operations):
        if isinstance(operation, MatMul):
            maker = sole_maker(operation.x)
            if isinstance(maker, Normalize) and _is_plain(maker):
                del kept[made[maker.out.buffer]]
                operation = replace(operation, x=maker.x, norm=maker.norm)
        elif isinstance(operation, Combine) and operation.operator == "add":
            earlier, later = sorted([operation.first, operation.second], key=lambda value: made.get(value.buffer, -1))
            maker = sole_maker(later)
            if isinstance(maker, MatMul | Experts | SumRanks) and not maker.residual and earlier.width == later.width:
                del kept[made[later.buffer]]
                operation = replace(maker, out=operation.out, residual=earlier)
        kept[place] = operation
        if out := result(operation):
            made[out.buffer] = place
    return Program(tuple(kept.values()), output, inputs)


def _is_plain(operation: Normalize) -> bool:
    return operation.size == operation.x.width and operation.norm.weight is not None and not operation.mean_square
