"""Looks ahead in a program, once, for work that one launch can take over from another.

With that, a Llama layer takes nine launches, and one more for each product that is split.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

import torch

from forerun.ops import operations as op
from forerun.ops.cuda.matrix import as_matrix
from forerun.ops.operations import Columns
from forerun.ops.parameters import Parameters
from forerun.ops.program import Program


@dataclass(frozen=True)
class Fusion:
    deferred: set[Columns]
    """Heads whose norm or rotation is left to the one operation that reads them."""
    queries: dict[op.Store, Columns]
    """The queries that are prepared by the launch that stores their layer's keys."""
    dtypes: dict[Columns, torch.dtype]
    """The values that only products read, and the type in which those multiply."""


def find_fusion(program: Program, parameters: Parameters) -> Fusion:
    readers: dict[int, list[tuple[op.Operation, Columns]]] = defaultdict(list)
    for operation in program.operations:
        for value in op.operands(operation):
            readers[value.buffer].append((operation, value))
    deferred, dtypes = set(), {}
    for operation in program.operations:
        out = op.result(operation)
        if out is None or out.buffer == program.output.buffer or any(read != out for _, read in readers[out.buffer]):
            continue
        users = [user for user, _ in readers[out.buffer]]
        if len(users) == 1 and _can_defer(operation, users[0]):
            deferred.add(out)
        wanted = {_operand_type(user, out, parameters) for user in users}
        if len(wanted) == 1:
            dtypes[out] = wanted.pop()
    queries = {
        store: attend.queries
        for store, attend in pairwise(program.operations)
        if isinstance(store, op.Store) and isinstance(attend, op.Attend) and store.kind == attend.kind
    }
    return Fusion(deferred, queries, dtypes)


def _can_defer(maker: op.Operation, user: op.Operation) -> bool:
    if isinstance(maker, op.RoPE):
        return isinstance(user, op.Store | op.Attend) and maker.head_dim == user.kind.head_dim and not maker.shift
    if not isinstance(maker, op.Normalize) or maker.norm.bias or maker.mean_square:
        return False
    if isinstance(user, op.RoPE):
        return maker.size == user.head_dim
    return isinstance(user, op.Store | op.Attend) and maker.size == user.kind.head_dim


def _operand_type(user: op.Operation, value: Columns, parameters: Parameters) -> torch.dtype:
    if isinstance(user, op.MatMul) and user.norm is None and value != user.residual:
        return as_matrix(parameters.matrices[user.matrix]).operand
    if isinstance(user, op.Experts) and value not in (user.routing, user.residual):
        return as_matrix(parameters.matrices[user.up]).operand
    return torch.float32
