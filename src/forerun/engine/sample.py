"""From a worker's tokens to a sample's updates: text, stops, log-probabilities and counts."""

from dataclasses import replace

from forerun.engine.answer_stops import AnswerStops
from forerun.engine.request import Request
from forerun.outputs import FinishReason, Logprob, PositionLogprobs, SpeculationStats, Update
from forerun.step import Admission, Chunk, SequenceResult, TokenLogprobs, TracedNode
from forerun.text.detokenizer import Detokenizer
from forerun.text.stops import StopFinder
from forerun.text.tokenizer import Tokenizer


class Sample:
    """One of a request's `n` samples. It reads token by token, so that how passes group them changes nothing."""

    def __init__(self, request: Request, admission: Admission, tokenizer: Tokenizer, eos: frozenset[int]) -> None:
        self.id = admission.sequence_id
        self.request = request
        self._admission = admission
        self._params = params = admission.params
        self._tokenizer = tokenizer
        self._eos = frozenset() if params.ignore_eos else eos
        self._detokenizer = Detokenizer(tokenizer, admission.tokens, params.skip_special_tokens)
        finder = StopFinder(params.stop or (), params.include_stop_str_in_output)
        self._stops = AnswerStops(finder, admission.structural_tags.thought_tags if admission.structural_tags else None)
        self._written = 0
        self._cached_tokens = 0
        self._prompt_logprobs: list[PositionLogprobs | None] | None = None if params.prompt_logprobs is None else [None]

    def read(self, chunk: Chunk, result: SequenceResult, cached_tokens: int) -> Update | None:
        """The update for a step, if it has news. Whatever follows a stop is cut from `result` too."""
        self._cached_tokens = cached_tokens
        if result.prompt_logprobs:
            self._collect_prompt_logprobs(chunk.start + 1, result.prompt_logprobs)
        only_scored = chunk.start + chunk.count == self._admission.max_length
        if not (result.tokens or only_scored or result.error is not None):
            return None

        update = self._new_update()
        for token in result.tokens:
            self._read_token(token, update)
            if update.finish_reason is not None:
                break
        if update.finish_reason == "stop":
            _cut(result, len(update.token_ids))
        if update.finish_reason is None and result.error is not None:
            update.finish_reason, update.error = "error", result.error
        elif only_scored:
            update.finish_reason = "length"
        if update.finish_reason is not None:
            update.text += self._stops.flush()

        update.sources = result.sources or [None] * len(result.tokens)
        _count(result, update.speculation)
        update.tree = result.tree
        if self._params.logprobs is not None:
            scored = zip(result.tokens, result.logprobs or [], strict=True)
            update.logprobs = [self._position(token, scores) for token, scores in scored]
        update.prompt_logprobs, self._prompt_logprobs = self._prompt_logprobs, None
        return update

    def take_scores(self, scores: list[PositionLogprobs | None]) -> None:
        """Report the prompt's log-probabilities as another sample found them."""
        self._prompt_logprobs = list(scores)

    def end(self, reason: FinishReason, error: str | None = None) -> Update:
        """The last update of a sample that is ended from outside."""
        update = replace(self._new_update(), text=self._stops.flush(), finish_reason=reason, error=error)
        if reason == "length":  # It had only to score its prompt, and another sample did.
            update.prompt_logprobs = self._prompt_logprobs
        return update

    def _new_update(self) -> Update:
        logprobs: list[PositionLogprobs] | None = None if self._params.logprobs is None else []
        return Update(self._admission.sample_index, logprobs=logprobs, num_cached_tokens=self._cached_tokens)

    def _read_token(self, token: int, update: Update) -> None:
        self._written += 1
        reason = self._admission.finish_reason(token, self._admission.prompt_length + self._written)
        is_stop = reason == "stop"
        piece = "" if is_stop and not self._params.include_stop_str_in_output else self._detokenizer.add(token)
        special = "" if piece else self._tokenizer.added_tokens.get(token, "")
        text, stop = self._stops.add(piece, special, may_stop=self._written > self._params.min_tokens)
        update.token_ids.append(token)
        update.token_texts.append(piece)
        update.text += text
        if stop is not None:
            update.finish_reason, update.stop_reason = "stop", stop
        elif reason is not None:
            update.finish_reason, update.stop_reason = reason, token if is_stop and token not in self._eos else None

    def _collect_prompt_logprobs(self, first: int, entries: list[TokenLogprobs]) -> None:
        known = self._prompt_logprobs
        if known is not None:
            # After a preemption the first ones come again.
            fresh = entries[len(known) - first :]
            known += map(self._position, self._admission.tokens[len(known) : len(known) + len(fresh)], fresh)

    def _position(self, token: int, scores: TokenLogprobs) -> PositionLogprobs:
        # A token that ties with the last alternative but is not among them ranks after it.
        ranked = {token: (scores.logprob, max(scores.rank, len(scores.top) + 1))}
        ranked |= {other: (logprob, rank) for rank, (other, logprob) in enumerate(scores.top, start=1)}
        return {
            other: Logprob(logprob, rank, self._tokenizer.token_bytes(other).decode(errors="replace"))
            for other, (logprob, rank) in ranked.items()
        }


def _cut(result: SequenceResult, kept: int) -> None:
    """Make `result` say nothing of the positions after its first `kept` tokens."""
    result.tokens = result.tokens[:kept]
    result.sources = result.sources[:kept]
    result.guesses = [(drafter, depth) for drafter, depth in result.guesses if depth <= kept]
    if result.logprobs is not None:
        result.logprobs = result.logprobs[:kept]
    if result.tree is not None:
        tree = result.tree
        result.tree = [replace(node, accepted=node.accepted and _depth(tree, node) <= kept) for node in tree]


def _depth(tree: list[TracedNode], node: TracedNode) -> int:
    return 1 if node.parent < 0 else 1 + _depth(tree, tree[node.parent])


def _count(result: SequenceResult, stats: SpeculationStats) -> None:
    stats.drafted, stats.passes = len(result.guesses), int(bool(result.tokens))
    stats.speculative_passes = int(bool(result.guesses))
    by_depth, by_drafter = stats.drafted_by_depth, stats.drafted_by_drafter
    for drafter, depth in result.guesses:
        by_depth[depth] = by_depth.get(depth, 0) + 1  # several times as quick as a `Counter`'s own ways
        by_drafter[drafter] = by_drafter.get(drafter, 0) + 1
    for depth, source in enumerate(result.sources, start=1):
        if source is not None:
            stats.accepted += 1
            stats.accepted_by_depth[depth] = 1
            stats.accepted_by_drafter[source] = stats.accepted_by_drafter.get(source, 0) + 1
    if result.counted is not None:
        setattr(stats, result.counted, 1)
    if result.backoff is not None:
        stats.backoffs[result.backoff] += 1
