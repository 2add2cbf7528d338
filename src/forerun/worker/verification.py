"""From a pass's logits to each sequence's result."""

from collections.abc import Sequence

from torch import Tensor

from forerun.errors import GenerationError
from forerun.ops.types import NO_TOKEN, RowSamplingParams
from forerun.runtime.batch import Segment
from forerun.runtime.runner import Runner
from forerun.sampling.logits_processors import LogitsProcessors
from forerun.sampling.logprobs import NOT_FINITE, token_logprobs
from forerun.speculation.draft import Draft
from forerun.speculation.rejection import distribution, sample_by_rejection
from forerun.speculation.tree import NodeId, Token
from forerun.speculation.verify import accepted_path
from forerun.step import Chunk, SequenceResult, TracedNode

_ALL_MASKED = (
    "No token is allowed here: structured output, min_tokens, logit_bias and the model's suppress_tokens together "
    "rule out every one."
)


class Rows:
    """One sequence's part in a pass: a chunk of its text, whose last row may be the root of a tree."""

    def __init__(self, chunk: Chunk, draft: Draft) -> None:
        self.chunk = chunk
        self.draft = draft
        sequence = draft.sequence
        self.end = chunk.start + chunk.count
        admission = sequence.admission
        self.writes = self.end == len(sequence.tokens) < admission.max_length
        self.decoding = self.writes and chunk.count == 1 and self.end > admission.prompt_length
        self.accepted: list[int] = []
        """Once it is verified, the places among its guesses of those that became text."""
        self.prompt_rows = 0
        """How many of the first rows predict a token of the prompt that is to be scored."""
        if admission.params.prompt_logprobs is not None:
            self.prompt_rows = max(min(self.end, admission.prompt_length - 1) - chunk.start, 0)

    @property
    def nodes(self) -> int:
        return len(self.draft.tree.paths) if self.writes else 0


def scored_rows(parts: Sequence[Rows]) -> list[int]:
    """The rows of the pass whose logits verification needs: for each part the prompt's, then one for each node."""
    rows: list[int] = []
    first = 0
    for part in parts:
        root = first + part.chunk.count - 1
        rows += range(first, first + part.prompt_rows)
        first = root + len(part.draft.tree.paths)
        if part.writes:
            rows += range(root, first)
    return rows


def verify(parts: Sequence[Rows], segments: Sequence[Segment], logits: Tensor, runner: Runner) -> list[SequenceResult]:
    """Sample every node of the batch at once, then walk each tree and commit its accepted path."""
    results = [SequenceResult(part.chunk.sequence_id, backoff=part.draft.backoff) for part in parts]
    raw = logits
    if any(part.prompt_rows for part in parts):
        raw = _score_prompts(parts, logits, results)
    processed = raw.clone() if any(p.draft.sequence.admission.params.logprobs is not None for p in parts) else raw

    processors = LogitsProcessors()
    draws: list[RowSamplingParams] = []
    for part, result in zip(parts, results, strict=True):
        if part.writes:
            sampler, paths = part.draft.sequence.sampler, part.draft.tree.paths
            try:
                processors.add(sampler, len(draws), paths)
            except GenerationError as error:
                result.error = str(error)
            draws += sampler.draws(paths)
    processors.apply(processed)
    samples = runner.model.ops.sample(processed, draws).tokens[:, 0].tolist() if draws else []

    first = 0
    for part, segment, result in zip(parts, segments, results, strict=True):
        if part.writes and not result.error:
            reached = _walk(part.draft, first, samples, raw, processed, result)
            if len(reached) > 1:
                part.accepted = [node - 1 for node in reached[1:]]
                runner.cache.commit(segment, part.accepted)
            _report(part.draft, reached, result)
        first += part.nodes
    return results


def _walk(
    draft: Draft,
    first: int,
    samples: Sequence[Token],
    raw: Tensor,
    processed: Tensor,
    result: SequenceResult,
) -> list[NodeId]:
    """Append the accepted tokens to the sequence and the result. Returns the node at which each was written.

    The tree's rows begin at `first`.
    """
    sequence, tree = draft.sequence, draft.tree
    admission = sequence.admission
    alternatives = admission.params.logprobs

    def sample(node: NodeId) -> Token:
        if samples[first + node] == NO_TOKEN:
            raise GenerationError(_ALL_MASKED if processed[first + node].isneginf().all() else NOT_FINITE)
        if proposal := sequence.proposals.get(tree.paths[node]):
            # The sampler has advanced along the path by now, so the node is its root.
            target = distribution(processed[first + node], sequence.sampler.draw(()))
            return sample_by_rejection(target, proposal, sequence.sampler.key((), "rejection"))
        return samples[first + node]

    path = []
    result.logprobs = None if alternatives is None else []
    try:
        for node, token in accepted_path(tree, sample):
            logprobs = None if alternatives is None else token_logprobs(raw[first + node], token, alternatives)
            sequence.append(token)
            path.append(node)
            result.tokens.append(token)
            if logprobs and result.logprobs is not None:
                result.logprobs.append(logprobs)
            if admission.finish_reason(token, len(sequence.tokens)):
                break
    except GenerationError as error:
        result.error = str(error)
    return path


def _report(draft: Draft, path: list[NodeId], result: SequenceResult) -> None:
    tree = draft.tree
    result.counted = draft.counted
    result.sources = [tree.sources[node] for node in path[1:]]
    if path:
        result.sources.append(None)
    result.guesses = list(zip(tree.sources, map(len, tree.paths), strict=True))[1:]
    if draft.sequence.admission.trace:
        result.tree = [
            TracedNode(
                tree.paths[node][-1], tree.parents[node] - 1, tree.sources[node], tree.probabilities[node], node in path
            )
            for node in range(1, len(tree))
        ]


def _score_prompts(parts: Sequence[Rows], logits: Tensor, results: Sequence[SequenceResult]) -> Tensor:
    """Fill in the prompts' log-probabilities. Returns the rest of the logits, which are the nodes'."""
    nodes: list[int] = []
    first = 0
    for part, result in zip(parts, results, strict=True):
        sequence = part.draft.sequence
        alternatives = sequence.admission.params.prompt_logprobs
        if alternatives is not None:
            tokens = sequence.tokens[part.chunk.start + 1 :][: part.prompt_rows]
            try:
                result.prompt_logprobs = [
                    token_logprobs(logits[row], token, alternatives) for row, token in enumerate(tokens, first)
                ]
            except GenerationError as error:
                result.error = str(error)
        first += part.prompt_rows
        nodes += range(first, first + part.nodes)
        first += part.nodes
    return logits[nodes]
