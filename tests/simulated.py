"""An executor without a model. It keeps pages and states of hashed text, and fails any plan that would misread them."""

import itertools
import random

from forerun.paging.layout import PAGE_SLOTS, CacheSizes
from forerun.step import SequenceResult, StepResult, TokenLogprobs, TracedNode, WorkerInfo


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


def prefix_keys(text):
    """Item n stands for the first n tokens: for their recurrent state, and for the keys of the last of them."""
    return list(itertools.accumulate(text, lambda key, token: hash((key, token)), initial=0))


class SimulatedCache:
    """Each slot names the text that it was computed from. A `part` is a chunk of a plan, or a segment of a pass."""

    def __init__(self, sizes):
        self.sizes = sizes
        self._slots = {}
        self._states = {}

    def check_apart(self, parts):
        """No part of a pass may write a state that another reads or writes."""
        states = [part.state for part in parts if part.state]
        written = [slot for state in states for slot in (state.own, state.save) if slot >= 0]
        assert len(set(written)) == len(written)
        assert not {state.restore for state in states} & set(written)

    def check_pages(self, part, text, end):
        """What the part's rows see of the first `end` tokens must be there."""
        keys = prefix_keys(text[:end])
        for pool, table, first in self._tables(part):
            assert not any(table[: first // PAGE_SLOTS])
            for position in range(first, end):
                assert self._slots.get(self._address(pool, table, position)) == keys[position + 1], (pool, position)

    def check_state(self, part, text):
        state, sizes = part.state, self.sizes
        assert (state is not None) == (sizes.states > 0)
        if state:
            assert 0 <= state.own < sizes.states
            for slot in state.restore, state.save:
                assert slot == -1 or sizes.states <= slot < sizes.states + sizes.saved_states
            if part.start or state.restore >= 0:
                source = state.restore if state.restore >= 0 else state.own
                assert self._states.get(source) == prefix_keys(text[: part.start])[-1], "state"

    def write(self, part, text, end, spare=0):
        """Commit the tokens from the part's start to `end`, and spoil the `spare` slots after them."""
        keys = prefix_keys(text[:end])
        for pool, table, _ in self._tables(part):
            for position in range(part.start, end + spare):
                key = keys[position + 1] if position < end else "a rejected guess"
                self._slots[self._address(pool, table, position)] = key
        if state := part.state:
            self._states[state.own] = keys[end]
            if state.save >= 0:
                self._states[state.save] = keys[state.save_at] if part.start <= state.save_at < end else "unknown"

    def _tables(self, part):
        """Each pool's name, the part's pages in it, and the first position that its first row sees there."""
        yield "pages", part.pages, 0
        if self.sizes.window is not None:
            yield "window_pages", part.window_pages, max(part.start - self.sizes.window + 1, 0)

    def _address(self, pool, table, position):
        page = table[position // PAGE_SLOTS]
        assert 0 <= page < getattr(self.sizes, pool)
        return pool, page, position % PAGE_SLOTS


def _committed(chunk, result):
    return chunk.start + chunk.count + len(result.tokens[:-1])


class SimulatedExecutor:
    """`depth` right guesses are checked in each pass that has room for them; None draws how many."""

    def __init__(self, pages=64, depth=0, next_token=hashed_token, context=512):
        """`pages` is a count, or the `CacheSizes` of a model with other kinds of layer."""
        sizes = pages if isinstance(pages, CacheSizes) else CacheSizes(pages)
        self.info = WorkerInfo(sizes, context, () if depth == 0 else ("model",), "simulated", 0, 0, 0, 0)
        self.depth = depth
        self.next_token = next_token
        self.before_step = lambda plan: None
        self.plans = []
        self.known = {}
        self.closed = False
        self.resets = 0
        self._cache = SimulatedCache(sizes)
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
        self._cache.check_apart(plan.chunks)
        for chunk in plan.chunks:
            _, text = self.known[chunk.sequence_id]
            self._cache.check_pages(chunk, text, chunk.start)
            self._cache.check_state(chunk, text)
        results = [self._run_chunk(chunk) for chunk in plan.chunks]
        # ...and again afterwards, in case one chunk wrote over another's page.
        for chunk, result in zip(plan.chunks, results, strict=True):
            self._cache.check_pages(chunk, self.known[chunk.sequence_id][1], _committed(chunk, result))
        return StepResult(results, draft_seconds=0.25, target_seconds=0.5)

    def reset_prefix_cache(self):
        self.resets += 1

    def close(self):
        self.closed = True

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
        committed = _committed(chunk, result)
        self._cache.write(chunk, text, committed, end + chunk.spare - committed)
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
