"""The tiny models that the self-check runs. They have a branch for each kind of operation in a program."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from forerun.config.model_fields import Fields
from forerun.families.base import Family
from forerun.ops import operations as op
from forerun.ops.parameters import Matrix, Vector
from forerun.ops.program import Program
from forerun.ops.recording import Activation, Function, Rotary, Storage, Value, Weights, join
from forerun.ops.types import is_gated
from forerun.runtime.spec import ModelSpec

WINDOW = 100
_WIDTH = 64
_EPS = 1e-5

Branch = Callable[[Weights, Value], Value]
Branches = dict[str, list[Branch]]
"""By the name of their check."""


@dataclass(frozen=True)
class Mlp:
    activation: Activation

    def __call__(self, weights: Weights, x: Value) -> Value:
        """Its second product has enough inputs to be split."""
        gated = ("gate",) if is_gated(self.activation) else ()
        normed = weights.norm(x, "norm", _EPS)
        return weights.mlp(normed, 1024, self.activation, bias=True, modules=(*gated, "up", "down"))


@dataclass(frozen=True)
class Attention:
    head_dim: int
    sliding: bool = False
    sinks: bool = False
    pairs: int | None = None
    """That are rotated, if not all."""
    gain: float = 1.0

    def __call__(self, weights: Weights, x: Value) -> Value:
        dim, pairs = self.head_dim, self.pairs or self.head_dim // 2
        rotary = Rotary(tuple(1e4 ** (-pair / pairs) for pair in range(pairs)), self.gain)
        q, k, v = weights.project(x, {"q": 4 * dim, "k": dim, "v": dim})
        q, k = (weights.norm(heads, "norm", _EPS, dim).rotate(rotary, dim) for heads in (q, k))
        stored = weights.store(k, v, dim, WINDOW if self.sliding else None)
        return weights.linear(weights.attend(q, stored, dim**-0.5, "sinks" if self.sinks else None), "out", _WIDTH)


@dataclass(frozen=True)
class Indexer:
    """Its queries and keys are signs, so that no rounding can change which groups a row attends to."""

    head_dim: int
    group: int

    def __call__(self, weights: Weights, x: Value) -> Value:
        dim, copies = self.head_dim, 3 * self.head_dim // _WIDTH + 1
        signs = join([(x * 1e9).apply("tanh")] * copies)
        keys, _, queries = signs.split(dim, copies * _WIDTH - 3 * dim, 2 * dim)
        indexed = weights.store(keys, keys, dim)
        q, k, v = weights.project(x, {"q": 4 * dim, "k": dim, "v": dim})
        selection = weights.select(queries, indexed, 40, self.group)
        attended = weights.attend(q, weights.store(k, v, dim), dim**-0.5, selection=selection)
        return weights.linear(join([attended, weights.attend(keys, indexed, 0, last=self.group)]), "out", _WIDTH)


@dataclass(frozen=True)
class Experts:
    activation: Activation

    def __call__(self, weights: Weights, x: Value) -> Value:
        return weights.experts(x, weights.route(x, "router", 4, 2), _WIDTH, self.activation, bias=True)


@dataclass(frozen=True)
class Routing:
    renormalize: bool
    scaled: bool

    def __call__(self, weights: Weights, x: Value) -> Value:
        routing = weights.route(x, "router", 4, 2, self.renormalize, scales="scales" if self.scaled else None)
        return weights.experts(x, routing, _WIDTH, "swiglu")


@dataclass(frozen=True)
class SigmoidRouting:
    renormalize: bool
    biased: bool

    def __call__(self, weights: Weights, x: Value) -> Value:
        routing = weights.route_by_sigmoid(x, "router", 4, 2, self.renormalize, "bias" if self.biased else None, 1e-6)
        return weights.experts(x, routing, _WIDTH, "swiglu")


@dataclass(frozen=True)
class LayerNorm:
    def __call__(self, weights: Weights, x: Value) -> Value:
        return weights.norm(x, "norm", _EPS, bias=True)


@dataclass(frozen=True)
class Dot:
    """As in a norm over a value that is split among ranks."""

    def __call__(self, weights: Weights, x: Value) -> Value:
        return x * x.dot(x, 1 / _WIDTH)


@dataclass(frozen=True)
class Convolution:
    width: int

    def __call__(self, weights: Weights, x: Value) -> Value:
        return weights.convolve(x, "convolution", self.width)


@dataclass(frozen=True)
class Recurrence:
    key_dim: int
    value_dim: int

    def __call__(self, weights: Weights, x: Value) -> Value:
        widths = {"q": self.key_dim, "k": self.key_dim, "v": 2 * self.value_dim, "beta": 2, "step": 2}
        q, k, v, beta, step = weights.project(x, widths)
        # The names make both vectors small, so that the state fades slowly.
        y = weights.recur(q, k, v, beta, step, self.key_dim, ("rate_bias", "step_bias"))
        return weights.linear(y, "out", _WIDTH)


@dataclass(frozen=True)
class SelectiveScan:
    key_dim: int
    value_dim: int

    def __call__(self, weights: Weights, x: Value) -> Value:
        q, k, v, step = weights.project(x, {"q": self.key_dim, "k": self.key_dim, "v": 2 * self.value_dim, "step": 2})
        y = weights.selective_scan(q, k * (1 / self.key_dim), v, step, self.key_dim, ("rate_bias", "step_bias", "skip"))
        return weights.linear(y, "out", _WIDTH)


@dataclass(frozen=True)
class Gate:
    function: Function

    def __call__(self, weights: Weights, x: Value) -> Value:
        return x * weights.norm(x, None, _EPS).apply(self.function, 0.5)


def branches_of(*programs: Program) -> Branches:
    branches: Branches = {}
    for operation in (operation for program in programs for operation in program.operations):
        if found := _branch_of(operation):
            name, branch = found
            if branch not in branches.setdefault(name, []):
                branches[name].append(branch)
    return branches


def usual_branches(head_dim: int = 128) -> Branches:
    """For a check without a model: every kind of operation."""
    return {
        "matrix products": [Mlp("swiglu")],
        "attention": [Attention(head_dim), Attention(head_dim, sliding=True, sinks=True)],
        "indexers": [Indexer(head_dim, 4)],
        "norms": [LayerNorm(), Dot()],
        "experts": [Experts("swiglu")],
        "convolutions": [Convolution(4)],
        "recurrences": [Recurrence(head_dim, head_dim)],
        "elementwise functions": [Gate("sigmoid")],
    }


def check_spec(branches: Sequence[Branch], dtype: Storage, context: int) -> ModelSpec:
    return ModelSpec(_Branches(branches, dtype, context))


def _branch_of(operation: op.Operation) -> tuple[str, Branch] | None:
    match operation:
        case (
            op.Normalize(norm=op.Norm(bias=Vector()))
            | op.MatMul(norm=op.Norm(bias=Vector()), matrix=Matrix(activation="none"))
        ):
            return "norms", LayerNorm()
        case op.Dot():
            return "norms", Dot()
        case op.RoPE(head_dim=dim, rotary=Rotary(frequencies=turns, gain=gain)) if (2 * len(turns), gain) != (dim, 1):
            return "attention", Attention(dim, pairs=len(turns), gain=gain)
        case op.Route(renormalize=renormalize, scales=scales) if scales or not renormalize:
            return "experts", Routing(renormalize, scales is not None)
        case op.SigmoidRoute(renormalize=renormalize, bias=bias):
            return "experts", SigmoidRouting(renormalize, bias is not None)
        case op.MatMul(matrix=matrix) if matrix.activation != "none":
            return "matrix products", Mlp(matrix.activation)
        case op.Attend(kind=kind, sinks=sinks):
            return "attention", Attention(kind.head_dim, kind.window is not None, sinks is not None)
        case op.Select(kind=kind, group=group):
            return "indexers", Indexer(kind.head_dim, group)
        case op.Experts(up=up):
            return "experts", Experts(up.activation)
        case op.Convolve():
            return "convolutions", Convolution(operation.kind.width)
        case op.GatedDeltaRule():
            return "recurrences", Recurrence(operation.kind.key_dim, operation.kind.value_dim)
        case op.SelectiveScan():
            return "recurrences", SelectiveScan(operation.kind.key_dim, operation.kind.value_dim)
        case op.Map(function=function):
            return "elementwise functions", Gate(function)
    return None


class _Branches(Family):
    """One layer, which sums its branches. They all read the embeddings, so no rounding can change a row's experts."""

    architectures = ()

    def __init__(self, branches: Sequence[Branch], dtype: Storage, context: int) -> None:
        self._branches = branches
        super().__init__("self-check", Fields({"dtype": dtype, "context": context}, "the self-check"))

    def read(self, config: Fields) -> None:
        self.vocab_size, self.hidden_size, self.layers, self.context = _WIDTH, _WIDTH, 1, config.integer("context")

    def forward(self, weights: Weights) -> Value:
        x = (weights.embed("embeddings", _WIDTH, _WIDTH) * _WIDTH**0.5).tap()
        first, *others = (branch(weights[f"branches.{index}"], x) for index, branch in enumerate(self._branches))
        return weights.logits(sum(others, first).tap(), "output", _WIDTH, tied=True)
