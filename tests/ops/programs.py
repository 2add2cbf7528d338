"""Small programs with random weights, which are the same on every back end."""

import torch

from forerun.checkpoints.dummy import random_tensor
from forerun.ops.operations import Columns
from forerun.ops.parameters import EXPERT, Matrix, Parameters
from forerun.ops.program import Program, fused
from forerun.ops.recording import Recording, Span, Value, Weights
from forerun.ops.replay import Replay
from forerun.ops.spans import Rank
from forerun.ops.state import KeyValues, State
from forerun.runtime.batch import Guess, build_batch

PAGES = [7, 2, 9, 0, 4, 11, 5]
PARENTS = [None, None, 0, 1, 0, 2, 3, 5, 4, 7, 6, 9, 9, 11, 8, 13, 10, 15]


def tree(parents):
    guesses = []
    for node, parent in enumerate(parents):
        guesses.append(Guess(0, 1 << node | (0 if parent is None else guesses[parent].ancestry)))
    return guesses


def path_of(guess):
    return [node for node in range(guess.ancestry.bit_length()) if guess.ancestry >> node & 1]


def record(forward, *widths, fuse=True):
    """The program of `forward(weights, *inputs)`."""
    recording = Recording(Rank())
    inputs = tuple(Columns(-1 - place, 0, width) for place, width in enumerate(widths))
    output = forward(Weights(recording), *(Value(recording, columns, Span.of(columns.width)) for columns in inputs))
    return (fused if fuse else Program)(tuple(recording.operations), output.columns, inputs)


def tensor_of(part, expert=0):
    return random_tensor(part.name.replace(EXPERT, str(expert)), part.shape, torch.float32, torch.device("cpu"))


def parameters_of(program, ops, storage="float32", tensor=tensor_of):
    def pack(matrix, expert):
        bias = torch.cat([tensor(part, expert) for part in matrix.biases]) if matrix.biases else None
        kept = "float32" if matrix.role == "router" else storage
        return ops.pack([tensor(part, expert) for part in matrix.parts], kept, bias, matrix.activation)

    matrices, vectors = {}, {}
    for each in program.parameters:
        if not isinstance(each, Matrix):
            vectors[each] = each.prepared(tensor(each.part, 0)).to(ops.device)
        else:
            matrices[each] = ops.stack([pack(each, n) for n in range(each.experts)]) if each.experts else pack(each, 0)
    return Parameters(matrices, vectors)


class Bound:
    """A program on a back end, with its pages, 3 running slots and 2 saved ones. All hold NaN until written."""

    def __init__(self, ops, program, storage="float32", dtype=torch.float32, parameters=None, pages=12):
        self.ops, self.program = ops, program
        self.replay = Replay(ops, program, parameters or parameters_of(program, ops, storage))
        self.state = State({}, {})
        for kind, layers in program.state.items():
            if isinstance(kind, KeyValues):
                stored = self.state.pages[kind] = ops.new_pages(kind, layers, pages, dtype)
                unwritten = -1 if dtype == torch.int8 else torch.nan  # four such bytes are a NaN
                stored.keys.fill_(unwritten), stored.values.fill_(unwritten)
            else:
                stored = self.state.recurrent[kind] = ops.new_states(kind, layers, 3, 2)
                stored.committed.fill_(torch.nan), stored.records.fill_(torch.nan)

    def random_rows(self, count):
        return torch.randn(count, sum(value.width for value in self.program.inputs))

    def __call__(self, x, *segments):
        """`x` has the columns of all inputs."""
        inputs = x.split([value.width for value in self.program.inputs], dim=1)
        batch = build_batch(segments, self.ops.device) if segments else None
        return self.replay.run(
            [each.contiguous().to(self.ops.device) for each in inputs], batch, self.state
        ).output.cpu()
