"""An executor without a model. It keeps a real paged cache of tokens, and fails any plan that would misread it."""

import random

from forerun.step import PAGE_SLOTS, CacheSizes, SequenceResult, StepResult, TokenLogprobs, TracedNode, WorkerInfo


def hashed_token(admission, text):
    """A next token that depends on the whole text, the seed and the sample."""
    return 3 + hash((admission.seed, admission.sample_index, *text)) % 50


def plain_text(admission, next_token=hashed_token):
    """What a sequence writes, worked out with no cache and no scheduler."""
    text = list(admission.tokens)
    while len(text) < admission.max_length:
        text.append(next_token(admission, text))
        if text[-1] in admission.stop_tokens:
            break
    return text[admission.prompt_length :]


def scores(position):
    return TokenLogprobs(-0.1 * position, 3, [(100, -0.01), (101, -0.02)])


class SimulatedExecutor:
    """`depth` right guesses are checked in each pass that has room for them; None draws how many."""

    def __init__(self, pages=64, depth=0, next_token=hashed_token, context=512):
        self.info = WorkerInfo(CacheSizes(pages), 1, context, () if depth == 0 else ("model",), "simulated", 0, 0, 0, 0)
        self.depth = depth
        self.next_token = next_token
        self.before_step = lambda plan: None
        self.plans = []
        self.known = {}
        self.closed = False
        self.resets = 0
        self._slots = {}
        self._random = random.Random(0)

    @property
    def rows(self):
        return sum(chunk.count for plan in self.plans for chunk in plan.chunks)

    def run(self, plan):
        self.before_step(plan)
        self.plans.append(plan)
        for sequence_id in plan.released:
            del self.known[sequence_id]
        for admission in plan.admitted:
            assert admission.sequence_id not in self.known
            self.known[admission.sequence_id] = admission, list(admission.tokens)
        # Everything is read before anything is written, so no plan can lean on the order of its chunks...
        for chunk in plan.chunks:
            self._check_cache(chunk)
        results = [self._run_chunk(chunk) for chunk in plan.chunks]
        # ...and again afterwards, in case one chunk wrote over another's page.
        for chunk in plan.chunks:
            self._check_cache(chunk)
        return StepResult(results, draft_seconds=0.25, target_seconds=0.5)

    def reset_prefix_cache(self):
        self.resets += 1

    def close(self):
        self.closed = True

    def _slot(self, chunk, position):
        page = chunk.pages[position // PAGE_SLOTS]
        assert 0 <= page < self.info.pages
        return page, position % PAGE_SLOTS

    def _check_cache(self, chunk):
        _, text = self.known[chunk.sequence_id]
        key = 0
        for position in range(chunk.start):
            key = hash((key, text[position]))
            assert self._slots[self._slot(chunk, position)] == key

    def _run_chunk(self, chunk):
        admission, text = self.known[chunk.sequence_id]
        end = chunk.start + chunk.count
        assert chunk.count > 0 and end <= len(text)
        result = SequenceResult(chunk.sequence_id)
        if admission.params.prompt_logprobs is not None:
            result.prompt_logprobs = [
                scores(at) for at in range(chunk.start + 1, min(end + 1, admission.prompt_length))
            ]
        if end == len(text) < admission.max_length:
            self._write(admission, text, chunk.spare, result)
        key = self._slots[self._slot(chunk, chunk.start - 1)] if chunk.start else 0
        for position in range(chunk.start, end + chunk.spare):
            kept = position < end + len(result.tokens) - 1 or position < end
            key = hash((key, text[position])) if kept else "a rejected guess"
            self._slots[self._slot(chunk, position)] = key
        return result

    def _write(self, admission, text, spare, result):
        depth = min(spare, self._random.randrange(20) if self.depth is None else self.depth)
        result.guesses = [("model", level + 1) for level in range(depth)]
        result.backoff = "no room" if self.depth and not depth and len(text) > admission.prompt_length else None
        for level in range(depth + 1):
            try:
                text.append(self.next_token(admission, text))
            except ArithmeticError as error:
                result.error = str(error)
                break
            result.tokens.append(text[-1])
            result.sources.append("model" if level < depth else None)
            if text[-1] in admission.stop_tokens or len(text) == admission.max_length:
                break
        if admission.params.logprobs is not None:
            result.logprobs = [scores(at) for at in range(len(text) - len(result.tokens), len(text))]
        if admission.trace:
            result.tree = [
                TracedNode(token, at - 1, "model", 1.0, True) for at, token in enumerate(result.tokens[:depth])
            ]
