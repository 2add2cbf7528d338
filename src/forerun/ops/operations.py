"""The operations that models are made of. `ops.reference` defines their arithmetic.

Each gives a row the same bits whatever the other rows of its pass are, and writes a new value that never changes.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from forerun.ops.parameters import Matrix, NgramTable, Vector
from forerun.ops.state import Convolution, KeyValues, Recurrence

Function = Literal["identity", "silu", "sigmoid", "gelu_tanh", "tanh", "signed_sqrt"]
"""The last is sign(x) * sqrt(max(|x|, 1e-6))."""


class Columns(NamedTuple):
    """Some columns of a numbered float32 buffer [rows, width]. An operation's `out` is a whole buffer."""

    buffer: int
    start: int
    width: int


@dataclass(frozen=True)
class Norm:
    """RMS norm, or layer norm if it has a bias."""

    weight: Vector | None
    eps: float
    bias: Vector | None = None


@dataclass(frozen=True)
class Rotary:
    """Turns element i of a head with element i + n, by float32(position) * frequencies[i], where there are n of those.

    The elements from 2n on stay as they are.
    """

    frequencies: tuple[float, ...]
    gain: float = 1.0
    """Multiplies the cosine and the sine."""
    long_frequencies: tuple[float, ...] = ()
    """LongRoPE's, which replace `frequencies` in the rows that are marked with `LONG_TEXT`."""
    short_context: int | None = None
    """With those, the most tokens that a text has before all its rows are to be so marked."""

    @property
    def short_and_long(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return self.frequencies, self.long_frequencies or self.frequencies


@dataclass(frozen=True)
class Embed:
    """Row `index - first` of the table, or zeros if it has no such row because another rank holds it."""

    out: Columns
    table: Matrix
    index: Literal["tokens", "positions"] = "tokens"
    first: int = 0


@dataclass(frozen=True)
class EmbedNgrams:
    """A row of the table for each head of each n-gram that ends with the row's token, the shortest n-gram's first.

    An n-gram's hash is the XOR of its tokens times their multipliers, and a head reads row `hash % size + offset`. The
    tokens before an earlier `end_token`, and before the text, count as `end_token`. A program has these first.
    """

    out: Columns
    table: NgramTable
    end_token: int
    kind: Convolution
    """It keeps the last tokens."""
    layer: int


@dataclass(frozen=True)
class Normalize:
    """Normalizes each run of `size` columns by itself."""

    out: Columns
    x: Columns
    norm: Norm
    size: int
    mean_square: Columns | None = None
    """One column, which stands in for the mean square of a value that is split among ranks."""


@dataclass(frozen=True)
class Dot:
    """One column: the sum of the products of two values' columns, times `scale`."""

    out: Columns
    first: Columns
    second: Columns
    scale: float


@dataclass(frozen=True)
class Join:
    """The columns of the parts, side by side."""

    out: Columns
    parts: tuple[Columns, ...]


@dataclass(frozen=True)
class MatMul:
    """residual + activation(norm(x) @ matrix.T + bias)."""

    out: Columns
    x: Columns
    matrix: Matrix
    norm: Norm | None = None
    residual: Columns | None = None


@dataclass(frozen=True)
class RoPE:
    out: Columns
    x: Columns
    head_dim: int
    rotary: Rotary
    shift: int = 0
    """Added to each position."""


@dataclass(frozen=True)
class PositionGain:
    """One column: 1 + beta * log(1 + position // period)."""

    out: Columns
    beta: float
    period: int


@dataclass(frozen=True)
class Store:
    """Writes each row's keys and values to its slot. Here and below, `layer` counts the layers of this kind."""

    keys: Columns
    values: Columns
    kind: KeyValues
    layer: int


@dataclass(frozen=True)
class Attend:
    """Attention over what is stored. Consecutive heads of `queries` share a key head."""

    out: Columns
    queries: Columns
    kind: KeyValues
    layer: int
    scale: float
    sinks: Vector | None = None
    """For each head, a score that joins the softmax but has no value."""
    last: int | None = None
    """A row attends to only this many positions, as under a window, although the cache keeps them all."""
    selection: Columns | None = None
    """What `Select` gave. Of a row's whole groups of `group` positions, it attends to these alone."""
    group: int = 1

    @property
    def window(self) -> int | None:
        return self.last or self.kind.window

    @property
    def heads(self) -> int:
        return self.queries.width // self.kind.head_dim


@dataclass(frozen=True)
class Select:
    """The numbers of the best `out.width` among a row's whole groups of `group` positions, in ascending order.

    A group's score is the sum over the heads of max(query @ key, 0), with the one key of its last position. Ties go to
    the lower number. A row that has no more groups than it may keep gives 0, 1, 2 and so on.
    """

    out: Columns
    queries: Columns
    kind: KeyValues
    layer: int
    group: int


@dataclass(frozen=True)
class Route:
    """The numbers of the `count` experts with the highest logits, best first, and then their weights.

    Ties go to the lower number. The weights are a softmax over the chosen logits if `renormalize`, and else over all.
    A row with NaN still names experts that exist.
    """

    out: Columns
    logits: Columns
    count: int
    renormalize: bool
    scales: Vector | None = None
    """A further factor for each expert's weight."""


@dataclass(frozen=True)
class SigmoidRoute:
    """As `Route`, but the experts with the highest sigmoid(logit) + bias are chosen, and weigh sigmoid(logit).

    If `renormalize`, the weights are divided by their sum plus `eps`.
    """

    out: Columns
    logits: Columns
    count: int
    renormalize: bool
    bias: Vector | None
    eps: float


@dataclass(frozen=True)
class Experts:
    """residual + the sum of weight * down(up(x)) over a row's chosen experts, best first."""

    out: Columns
    x: Columns
    routing: Columns
    up: Matrix
    down: Matrix
    residual: Columns | None = None

    @property
    def count(self) -> int:
        return self.routing.width // 2


@dataclass(frozen=True)
class Convolve:
    """A causal convolution of each channel by itself, over a row's own input and those of the rows that it sees."""

    out: Columns
    x: Columns
    kind: Convolution
    layer: int
    weight: Vector
    """[channels, 1, width], the oldest input's first."""
    bias: Vector | None = None


@dataclass(frozen=True)
class GatedDeltaRule:
    """The gated delta rule (arXiv 2412.06464), one token after another. Consecutive heads share a key head.

    q and k are divided by sqrt(their sum of squares + 1e-6), and q also by sqrt(key_dim). Then each head does:

        S *= exp(-exp(log_rate) * softplus(step + step_bias));  u = sigmoid(beta) * (v - k @ S);  S += outer(k, u)

    and gives q @ S. Text changes the committed state. A guess leaves it alone, and writes a record.
    Prompts go one token after another too, since the chunked form rounds differently.
    """

    out: Columns
    queries: Columns
    keys: Columns
    values: Columns
    beta: Columns
    step: Columns
    kind: Recurrence
    layer: int
    log_rate: Vector
    step_bias: Vector


@dataclass(frozen=True)
class SelectiveScan:
    """Mamba-2's recurrence (arXiv 2405.21060), whose C, B and x are the queries, keys and values. Each head does:

        dt = softplus(step + step_bias);  S *= exp(-exp(log_rate) * dt);  S += outer(k, dt * v)

    and gives q @ S + skip * v. Heads share keys, and guesses write records, as in the gated delta rule.
    """

    out: Columns
    queries: Columns
    keys: Columns
    values: Columns
    step: Columns
    kind: Recurrence
    layer: int
    log_rate: Vector
    step_bias: Vector
    skip: Vector


Recur = GatedDeltaRule | SelectiveScan


@dataclass(frozen=True)
class Map:
    """function(x) * scale * weight."""

    out: Columns
    x: Columns
    function: Function = "identity"
    scale: float = 1.0
    weight: Vector | None = None
    """One number, or one for each column."""


@dataclass(frozen=True)
class Combine:
    """Column by column. If `second` is narrower, each of its columns goes with an equal run of the first's."""

    out: Columns
    first: Columns
    second: Columns
    operator: Literal["add", "multiply"]


@dataclass(frozen=True)
class ConvolveBlocks:
    """A causal convolution within each run of `size` rows. A row's kernel is `base` plus its own `dynamic`."""

    out: Columns
    x: Columns
    base: Vector
    """[1, width, channels], the weights of the row's own input first."""
    dynamic: Columns
    """[width, groups] for each row. Neighbouring channels share a group."""
    size: int


@dataclass(frozen=True)
class SumRanks:
    """residual + every rank's x, in rank order."""

    out: Columns
    x: Columns
    residual: Columns | None = None


@dataclass(frozen=True)
class Tap:
    """Marks the hidden state after `layers` layers. A pass can read it there, or begin there."""

    x: Columns
    layers: int


Kernel = (
    Embed
    | Normalize
    | Dot
    | Join
    | MatMul
    | RoPE
    | PositionGain
    | Store
    | Attend
    | Select
    | Route
    | SigmoidRoute
    | Experts
    | Convolve
    | GatedDeltaRule
    | SelectiveScan
    | Map
    | Combine
)
"""What a back end runs. `Replay` runs the other operations, which are the same on all."""

Operation = Kernel | ConvolveBlocks | EmbedNgrams | SumRanks | Tap


def operands(operation: Operation) -> list[Columns]:
    if isinstance(operation, Join):
        return list(operation.parts)
    return [value for name, value in vars(operation).items() if isinstance(value, Columns) and name != "out"]


def result(operation: Operation) -> Columns | None:
    return None if isinstance(operation, Store | Tap) else operation.out
