"""What a family is written with. Each call appends operations to a program; none reads a weight."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from forerun.ops import operations as op
from forerun.ops.operations import Columns, Function, Rotary
from forerun.ops.parameters import EXPERT, Layout, Matrix, NgramTable, Part, Vector
from forerun.ops.program import Program, fused
from forerun.ops.spans import Rank, Span
from forerun.ops.state import Convolution, KeyValues, Kind, Recurrence
from forerun.ops.types import Activation, Storage, is_gated

__all__ = [
    "Activation",
    "Function",
    "Rotary",
    "Selection",
    "Span",
    "Storage",
    "Stored",
    "Value",
    "Weights",
    "join",
    "record",
]


@dataclass
class Recording:
    rank: Rank
    operations: list[op.Operation] = field(default_factory=list)
    embeddings: Matrix | None = None
    """The first table that was read by token."""
    taps: int = 0
    layers: Counter[Kind] = field(default_factory=Counter)
    stored: dict[int, "Stored"] = field(default_factory=dict)
    """By the number of the model's layer that wrote them."""

    def add(self, span: Span, operation: Callable[..., op.Operation], *fields: Any) -> "Value":
        """A buffer has the number of the operation that writes it."""
        out = Columns(len(self.operations), 0, span.width)
        self.operations.append(operation(out, *fields))
        return Value(self, out, span)

    def new_layer(self, kind: Kind) -> int:
        self.layers[kind] += 1
        return self.layers[kind] - 1

    def programs(self, output: "Value") -> tuple[Program, Program]:
        """From the tokens to the last tap, and from there to `output`."""
        operations = sorted(self.operations, key=lambda operation: not isinstance(operation, op.EmbedNgrams))
        end, last = max((place, tap.x) for place, tap in enumerate(operations, 1) if isinstance(tap, op.Tap))
        return fused(operations[:end], last), fused(operations[end:], output.columns, (last,))


@dataclass(frozen=True, eq=False)
class Value:
    """Activations [rows, width], of which this rank holds the columns in `span`."""

    recording: Recording
    columns: Columns
    span: Span

    def __add__(self, other: "Value") -> "Value":
        return self._then(op.Combine, other.columns, "add")

    def __mul__(self, other: "Value | float") -> "Value":
        if isinstance(other, Value):
            return self._then(op.Combine, other.columns, "multiply")
        return self if other == 1 else self.apply("identity", other)

    def apply(self, function: Function, scale: float = 1.0) -> "Value":
        """function(self) * scale."""
        return self._then(op.Map, function, scale)

    def split(self, *widths: Span | int) -> list["Value"]:
        spans = [Span.of(width) for width in widths]
        starts = list(accumulate((span.width for span in spans), initial=self.columns.start))
        assert starts.pop() == self.columns.start + self.columns.width, "the widths must add up to the value's"
        return [
            Value(self.recording, Columns(self.columns.buffer, start, span.width), span)
            for start, span in zip(starts, spans, strict=True)
        ]

    def rotate(self, rotary: Rotary | None, head_dim: int, shift: int = 0) -> "Value":
        return self if rotary is None else self._then(op.RoPE, head_dim, rotary, shift)

    def dot(self, other: "Value", scale: float = 1.0) -> "Value":
        """One column, summed over the ranks if the values are split."""
        return _summed(self.recording.add(Span.of(1), op.Dot, self.columns, other.columns, scale), self.span)

    def tap(self) -> "Value":
        """Mark this as the hidden state after the embeddings, or after one more layer."""
        self.recording.operations.append(op.Tap(self.columns, self.recording.taps))
        self.recording.taps += 1
        return self

    def _then(self, operation: Callable[..., op.Operation], *fields: Any) -> "Value":
        return self.recording.add(self.span, operation, self.columns, *fields)


def join(values: Sequence[Value]) -> Value:
    """Values that every rank holds whole, side by side."""
    span = Span.of(sum(value.span.width for value in values))
    return values[0].recording.add(span, op.Join, tuple(value.columns for value in values))


class Selection(NamedTuple):
    """The groups of positions that each row is to attend to."""

    numbers: Columns
    group: int


class Stored(NamedTuple):
    """One layer's keys and values in the cache. Later layers may attend to them too."""

    kind: KeyValues
    layer: int


@dataclass(frozen=True)
class Weights:
    """The checkpoint's tensors under one module, by their names in transformers. `weights["mlp"]` goes one deeper.

    A width given as a `Span` from `rank` is split among the ranks, and a product over such inputs is summed over them.
    """

    recording: Recording
    prefix: str = ""
    layout: Layout = "plain"

    def __getitem__(self, module: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{module}.")

    @property
    def rank(self) -> Rank:
        return self.recording.rank

    def stored_as(self, layout: Layout) -> "Weights":
        return replace(self, layout=layout)

    def embed(self, module: str, rows: int, width: int, index: Literal["tokens", "positions"] = "tokens") -> Value:
        span = self.rank.share(rows) if index == "tokens" else Span.of(rows)
        table = replace(self._matrix(Span.of(width), {module: span}), role="table")
        if index == "tokens" and self.recording.embeddings is None:
            self.recording.embeddings = table
        return _summed(self.recording.add(Span.of(width), op.Embed, table, index, span.own[0].start), span)

    def embed_ngrams(self, module: str, length: int, heads: int, width: int, end_token: int) -> Value:
        """Every rank reads whole rows. `heads` is for each n-gram, and `width` is that of them all."""
        table = NgramTable(self.prefix + module, length, heads, width // heads // (length - 1))
        kind = Convolution(length, length)
        return self.recording.add(
            Span.of(width), op.EmbedNgrams, table, end_token, kind, self.recording.new_layer(kind)
        )

    def logits(self, x: Value, module: str, vocab_size: int, tied: bool) -> Value:
        span = self.rank.share(vocab_size)
        tied_to = self.recording.embeddings if tied else None
        table = replace(self._matrix(x.span, {module: span}), role="table", tied_to=tied_to)
        return self.recording.add(span, op.MatMul, x.columns, table)

    def project(
        self, x: Value, modules: Mapping[str, Span | int], bias: bool = False, precise: bool = False
    ) -> list[Value]:
        """One product for several modules that read `x`, each given with its outputs.

        `precise` is for a small matrix that steers much else, which is never rounded to fewer than eight bits.
        """
        assert not x.span.held, "a split value goes through `linear`"
        matrix = replace(self._matrix(x.span, modules, bias), role="precise" if precise else "layer")
        return self.recording.add(Span.of(matrix.outputs), op.MatMul, x.columns, matrix).split(*modules.values())

    def project_joined(self, xs: Sequence[Value], modules: Mapping[str, Span | int], bias: bool = False) -> list[Value]:
        """The same for modules that read several values side by side: the sum of a product for each."""
        starts = list(accumulate((x.span.whole for x in xs), initial=0))
        products: list[Value] = []
        for x, start in zip(xs, starts, strict=False):
            inputs = Span(starts[-1], (range(start, start + x.span.whole),))
            matrix = self._matrix(inputs, modules, bias and not start)
            product = self.recording.add(Span.of(matrix.outputs), op.MatMul, x.columns, matrix)
            products.append(products[-1] + product if products else product)
        return products[-1].split(*modules.values())

    def linear(self, x: Value, module: str, outputs: Span | int, bias: bool = False) -> Value:
        matrix = self._matrix(x.span, {module: outputs}, bias)
        return _summed(self.recording.add(Span.of(outputs), op.MatMul, x.columns, matrix), x.span)

    def mlp(
        self,
        x: Value,
        width: int,
        activation: Activation,
        bias: bool = False,
        modules: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj"),
    ) -> Value:
        """An activation without a gate takes two modules."""
        span = self.rank.share(width)
        up = replace(self._matrix(x.span, dict.fromkeys(modules[:-1], span), bias), activation=activation)
        return self.linear(self.recording.add(span, op.MatMul, x.columns, up), modules[-1], x.span, bias)

    def norm(
        self,
        x: Value,
        module: str | None,
        eps: float,
        head_dim: int | None = None,
        offset: float = 0.0,
        bias: bool = False,
    ) -> Value:
        """RMS norm times `offset` plus the module's weight, if there is a module. With a bias it is a layer norm.

        With `head_dim`, each head is normalized by itself, and all share one weight.
        """
        span = Span.of(head_dim or x.span)
        weight = None if module is None else self._vector(f"{module}.weight", span, offset=offset)
        norm = op.Norm(weight, eps, self._vector(f"{module}.bias", span) if bias else None)
        mean_square = None
        if span.held:
            assert not bias, "a layer norm cannot be split"
            mean_square = x.dot(x, 1 / span.held).columns
        return self.recording.add(x.span, op.Normalize, x.columns, norm, span.width, mean_square)

    def scale(self, x: Value, tensor: str, width: Span | int, factor: float = 1.0, offset: float = 0.0) -> Value:
        """x times `offset` plus a tensor, which has `x.span` for its width, or 1."""
        vector = self._vector(tensor, Span.of(width), offset=offset)
        return self.recording.add(x.span, op.Map, x.columns, "identity", factor, vector)

    def position_gain(self, beta: float, period: int) -> Value:
        return self.recording.add(Span.of(1), op.PositionGain, beta, period)

    def store(self, keys: Value, values: Value, head_dim: int, window: int | None = None) -> Stored:
        kind = KeyValues(keys.span.width // head_dim, head_dim, window)
        stored = Stored(kind, self.recording.new_layer(kind))
        self.overwrite(stored, keys, values)
        self.recording.stored[self.recording.taps - 1] = stored
        return stored

    def overwrite(self, stored: Stored, keys: Value, values: Value) -> None:
        self.recording.operations.append(op.Store(keys.columns, values.columns, *stored))

    def stored_by(self, layer: int) -> Stored:
        """The keys and values of an earlier layer, for one that has none of its own."""
        return self.recording.stored[layer]

    def attend(
        self,
        queries: Value,
        stored: Stored,
        scale: float,
        sinks: str | None = None,
        last: int | None = None,
        selection: Selection | None = None,
    ) -> Value:
        vector = self._vector(sinks, queries.span.per_head(stored.kind.head_dim)) if sinks else None
        return self.recording.add(
            queries.span, op.Attend, queries.columns, *stored, scale, vector, last, *selection or ()
        )

    def select(self, queries: Value, stored: Stored, count: int, group: int) -> Selection:
        """The `count` groups of positions whose last keys suit the queries best."""
        return Selection(self.recording.add(Span.of(count), op.Select, queries.columns, *stored, group).columns, group)

    def route(
        self,
        x: Value,
        module: str,
        experts: int,
        count: int,
        renormalize: bool = True,
        bias: bool = False,
        scales: str | None = None,
    ) -> "Routing":
        """Choose `count` of the experts for each row, by the logits that the module gives."""
        logits = self._router_logits(x, module, experts, bias)
        vector = self._vector(scales, Span.of(experts)) if scales else None
        chosen = self.recording.add(Span.of(2 * count), op.Route, logits, count, renormalize, vector)
        return Routing(chosen.columns, experts)

    def route_by_sigmoid(
        self, x: Value, module: str, experts: int, count: int, renormalize: bool, bias: str | None, eps: float
    ) -> "Routing":
        """`bias` is the tensor that changes the choice."""
        logits = self._router_logits(x, module, experts)
        vector = self._vector(bias, Span.of(experts)) if bias else None
        chosen = self.recording.add(Span.of(2 * count), op.SigmoidRoute, logits, count, renormalize, vector, eps)
        return Routing(chosen.columns, experts)

    def experts(self, x: Value, routing: "Routing", width: int, activation: Activation, bias: bool = False) -> Value:
        """MLPs under `experts.N`, each split among the ranks as a dense one is."""
        span, expert = self.rank.share(width), self[f"experts.{EXPERT}"]
        gate = {"gate_proj": span} if is_gated(activation) else {}
        up = expert._matrix(x.span, gate | {"up_proj": span}, bias)
        down = expert._matrix(span, {"down_proj": x.span}, bias)
        matrices = replace(up, activation=activation, experts=routing.experts), replace(down, experts=routing.experts)
        return _summed(self.recording.add(x.span, op.Experts, x.columns, routing.chosen, *matrices), span)

    def convolve(self, x: Value, module: str, width: int, bias: bool = False, dilation: int = 1) -> Value:
        kind = Convolution(x.span.width, (width - 1) * dilation + 1)
        weight = replace(self._vector(f"{module}.weight", x.span, (1, width)), dilation=dilation)
        biases = self._vector(f"{module}.bias", x.span) if bias else None
        return self.recording.add(x.span, op.Convolve, x.columns, kind, self.recording.new_layer(kind), weight, biases)

    def recur(
        self, queries: Value, keys: Value, values: Value, beta: Value, step: Value, key_dim: int, rates: tuple[str, str]
    ) -> Value:
        """The gated delta rule. `beta` and `step` have a column for each head, and so have the tensors in `rates`."""
        kind = Recurrence(beta.span.width, key_dim, values.span.width // beta.span.width)
        inputs = (value.columns for value in (queries, keys, values, beta, step))
        vectors = (self._vector(name, beta.span) for name in rates)
        return self.recording.add(
            values.span, op.GatedDeltaRule, *inputs, kind, self.recording.new_layer(kind), *vectors
        )

    def selective_scan(
        self, queries: Value, keys: Value, values: Value, step: Value, key_dim: int, tensors: tuple[str, str, str]
    ) -> Value:
        """Mamba-2's recurrence. `step` has a column for each head, and so have the rate, the bias and the skip."""
        kind = Recurrence(step.span.width, key_dim, values.span.width // step.span.width)
        inputs = (value.columns for value in (queries, keys, values, step))
        vectors = (self._vector(name, step.span) for name in tensors)
        return self.recording.add(
            values.span, op.SelectiveScan, *inputs, kind, self.recording.new_layer(kind), *vectors
        )

    def _router_logits(self, x: Value, module: str, experts: int, bias: bool = False) -> Columns:
        router = replace(self._matrix(x.span, {module: experts}, bias), role="router")
        return self.recording.add(Span.of(experts), op.MatMul, x.columns, router).columns

    def _matrix(self, inputs: Span, modules: Mapping[str, Span | int], bias: bool = False) -> Matrix:
        (columns,) = inputs.own
        spans = {self.prefix + module: Span.of(outputs) for module, outputs in modules.items()}
        parts = (Part(f"{n}.weight", (s.whole, inputs.whole), s.own, columns, self.layout) for n, s in spans.items())
        biases = (Part(f"{n}.bias", (s.whole,), s.own, None, self.layout) for n, s in spans.items() if bias)
        return Matrix(tuple(parts), inputs.width, tuple(biases), adds_bias=not inputs.held or self.rank.index == 0)

    def _vector(self, name: str, span: Span, rest: tuple[int, ...] = (), offset: float = 0.0) -> Vector:
        return Vector(Part(self.prefix + name, (span.whole, *rest), span.own), offset)


class Routing(NamedTuple):
    chosen: Columns
    experts: int


def record(function: Callable[..., Value], *widths: int, rank: Rank | None = None) -> Program:
    """The program of `function(weights, *inputs)` for inputs of these widths: by default the whole of it."""
    recording = Recording(rank or Rank())
    inputs = [Value(recording, Columns(-1 - place, 0, width), Span.of(width)) for place, width in enumerate(widths)]
    output = function(Weights(recording), *inputs)
    return fused(recording.operations, output.columns, tuple(value.columns for value in inputs))


def _summed(value: Value, over: Span) -> Value:
    return value.recording.add(value.span, op.SumRanks, value.columns) if over.held else value
