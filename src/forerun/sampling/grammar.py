"""Structured output: which tokens keep a text on course to be JSON that fits a schema. llguidance does the parsing."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from forerun.errors import GenerationError, InputError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    from forerun.text.tokenizer import Tokenizer

MAX_SCHEMA_BYTES = 64 * 1024
"""Largest schema, as compact JSON."""

_STACK_BYTES = 1024 * 1024 * 1024  # address space: only what is touched takes memory
_stack_size_lock = threading.Lock()

_Result = TypeVar("_Result")


def check_schema(schema: dict[str, Any]) -> None:
    """Raise InputError unless `schema` can be enforced. Needs no tokenizer, and any thread may call it."""
    from llguidance import LLMatcher

    if problem := _on_deep_stack(partial(LLMatcher.validate_grammar, _source(schema), limits=_limits())):
        raise InputError(f"The JSON schema cannot be enforced: {_summary(problem)}. Correct or simplify it.")


class GrammarCompiler:
    """Makes grammars over one vocabulary. Its token trie, which takes up to a second, is built on first use."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._latest: tuple[str, LLMatcher] | None = None
        """A request's samples share a schema, and a large one holds up every stream while it compiles."""

    @cached_property
    def _trie(self) -> LLTokenizer:
        from llguidance.hf import from_tokenizer

        return from_tokenizer(self._tokenizer.hf, n_vocab=max(self._vocab_size, len(self._tokenizer.hf)))

    def compile(self, schema: dict[str, Any], stop_tokens: frozenset[int]) -> Grammar:
        from llguidance import LLMatcher

        try:
            source = _source(schema)
            if self._latest is None or self._latest[0] != source:
                matcher = _on_deep_stack(partial(LLMatcher, self._trie, source, log_level=0, limits=_limits()))
                self._latest = source, matcher
        except ValueError as error:
            raise GenerationError(f"Structured output cannot start: {error}") from error
        _raise_if_failed(self._latest[1])
        return Grammar(self._latest[1].deep_copy(), self._vocab_size, stop_tokens, self._trie.eos_tokens)


class Grammar:
    """One sequence's place in its JSON. Only `advance` moves it."""

    def __init__(
        self, matcher: LLMatcher, vocab_size: int, stop_tokens: frozenset[int], parser_stops: Sequence[int]
    ) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._stop_tokens = stop_tokens
        self._stops = [token for token in stop_tokens if token < vocab_size]
        self._parser_stops = [token for token in parser_stops if token < vocab_size]
        # Guesses are tried on a copy. A parser that hits a limit stays failed, and a guess must not fail a request.
        self._scout: LLMatcher | None = None

    def allowed(self) -> NDArray[np.bool_]:
        """A mask of the tokens that may come next.

        Stop tokens are in it only where the JSON is complete. There they are the only choice, except after a bare
        number, which may also grow.
        """
        mask = self._mask(self._matcher)
        _raise_if_failed(self._matcher)
        return mask

    def advance(self, token: int) -> None:
        """Take an accepted token, which `allowed` must have offered."""
        if token in self._stop_tokens and self._matcher.is_accepting():
            return
        self._matcher.consume_token(token)
        _raise_if_failed(self._matcher)
        if self._scout is not None and not self._scout.consume_token(token):
            self._scout = None

    def forced(self, path: Sequence[int]) -> list[int]:
        """The tokens that must follow the guesses `path`: none if there is a choice, or if `path` is not allowed."""
        with self._after(path) as scout:
            if scout is None:
                return []
            return list(scout.compute_ff_tokens())

    def allowed_after(self, path: Sequence[int]) -> NDArray[np.bool_] | None:
        """What `allowed` would give after the guesses `path`, or None if they break the grammar or end the text."""
        with self._after(path) as scout:
            if scout is None:
                return None
            mask = self._mask(scout)
            return None if scout.is_error() else mask

    @contextmanager
    def _after(self, path: Sequence[int]) -> Iterator[LLMatcher | None]:
        if any(
            token in self._stop_tokens or token in self._parser_stops or token >= self._vocab_size for token in path
        ):
            yield None
            return
        if self._scout is None:
            self._scout = self._matcher.deep_copy()
        scout = self._scout
        taken = scout.try_consume_tokens(list(path)) if path else 0
        try:
            yield scout if taken == len(path) and not scout.is_error() else None
        finally:
            if taken:
                scout.rollback(taken)
            if scout.is_error():
                self._scout = None

    def _mask(self, matcher: LLMatcher) -> NDArray[np.bool_]:
        if matcher.is_stopped():
            mask = np.zeros(self._vocab_size, dtype=np.bool_)
        else:
            bits = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8)
            mask = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        mask[self._parser_stops] = False
        mask[self._stops] = matcher.is_accepting()
        return mask


def _source(schema: dict[str, Any]) -> str:
    """The schema in llguidance's grammar format."""
    from llguidance import LLMatcher

    try:
        text = json.dumps(schema, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
        size = len(text.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The JSON schema is not JSON: {error}.") from error
    if size > MAX_SCHEMA_BYTES:
        raise InputError(f"The JSON schema has {size:,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}. Shorten it.")
    try:
        # One fixed layout, that of json.dumps: a model cannot loop on whitespace, and keys and punctuation are forced.
        return LLMatcher.grammar_from_json_schema(
            text,
            overrides={
                "whitespace_flexible": False,
                "whitespace_pattern": None,
                "item_separator": ", ",
                "key_separator": ": ",
            },
        )
    except ValueError as error:
        raise InputError(f"The JSON schema cannot be read: {_summary(str(error))}.") from error


def _on_deep_stack(work: Callable[[], _Result]) -> _Result:
    """llguidance recurses along a chain of `$ref`s. A long one overflows a usual stack, which kills the process."""
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    # Not a pool, which takes no work once the main thread has ended.
    with _stack_size_lock:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, name="forerun-schema").start()
        finally:
            threading.stack_size(usual)
    return outcome.result()


def _limits() -> LLParserLimits:
    from llguidance import LLParserLimits

    # Verbose errors quote the text so far, which must stay out of logs.
    return LLParserLimits(verbose_errors=False)


def _raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise GenerationError(f"The JSON schema could not be followed: {_summary(matcher.get_error())}.")


def _summary(message: str) -> str:
    return message.strip().partition("\n")[0].rstrip(".")[:300]
