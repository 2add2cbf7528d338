"""Structured output: which tokens keep a text on course to meet its constraint. llguidance does the parsing."""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from forerun.config.structured import Constraint
from forerun.errors import GenerationError, InputError
from forerun.sampling import patterns
from forerun.sampling.forced_tokens import forced_token
from forerun.sampling.schemas import Sizes, measure, rewritten, unenforceable
from forerun.sampling.trie import build_trie
from forerun.text.tokenizer import Tokenizer

MAX_SCHEMA_BYTES = 64 * 1024
"""Largest schema, as compact JSON."""

# One fixed layout, that of json.dumps: a model cannot loop on whitespace, and keys and punctuation are forced.
_LAYOUT: Any = {"whitespace_flexible": False, "whitespace_pattern": None, "item_separator": ", ", "key_separator": ": "}
_LONG_RUN = 32  # forced tokens
_PARSER_ROW = 50_000  # With llguidance's 2,000, an object of 500 optional properties fails while it is written.
_STACK_BYTES = 1024 * 1024 * 1024  # address space: only what is touched takes memory
_stack_size_lock = threading.Lock()

_Result = TypeVar("_Result")


def measure_schema(schema: dict[str, Any]) -> Sizes:
    """Its sizes, for a front with limits of its own, at a small part of the cost of compiling it."""
    return _on_deep_stack(partial(_rewritten_and_measured, schema))[1]


@dataclass(frozen=True, eq=False)
class CompiledConstraint:
    """A parser that has read nothing, which all the samples of a request copy."""

    matcher: LLMatcher
    vocab_size: int
    parser_stops: Sequence[int]
    opening: list[int]
    """The tokens that are forced at the start."""
    find_forced: Callable[[LLMatcher], list[int]] | None
    """Finds one forced token, for a matcher that forces none itself."""

    def start(self, stop_tokens: frozenset[int]) -> "Grammar":
        return Grammar(self, stop_tokens)


_indexed: WeakValueDictionary[tuple[int, int | None, int], "GrammarCompiler"] = WeakValueDictionary()
"""Compilers over one vocabulary share its index, for as long as the first of them lives."""


class GrammarCompiler:
    """Compiles constraints over one vocabulary. Any thread may call it, and other threads run meanwhile."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self._indexing = threading.Lock()
        self._trie: LLTokenizer | str | None = None
        """Or why there can be none."""

    def index_vocabulary(self) -> None:
        """Do now what the first constraint would: about a second's work, which does hold up every other thread."""
        with self._indexing:
            twin = _indexed.get(key := (id(self.tokenizer.backend), self.tokenizer.eos_token, self.vocab_size))
            if self._trie is None and twin:
                self._trie = twin._trie
            if self._trie is None:
                try:
                    self._trie = build_trie(self.tokenizer, self.vocab_size)
                except ValueError as error:
                    self._trie = _summary(str(error))
            _indexed.setdefault(key, self)

    def compile(self, constraint: Constraint) -> CompiledConstraint:
        """Raises InputError, with the cause, if it cannot be enforced. A large one takes a second or two."""
        return _on_deep_stack(partial(self._compile, constraint))

    def _compile(self, constraint: Constraint) -> CompiledConstraint:
        kind = constraint.kind
        if kind == "json":
            source, refusal = _schema_source(_rewritten_and_measured(constraint.source)[0]), unenforceable
        else:
            source, refusal = patterns.source_of(constraint), partial(patterns.refusal, kind)
        self.index_vocabulary()
        if self._trie is None or isinstance(self._trie, str):
            raise InputError(f"Structured output does not work with this model's tokenizer: {self._trie}.")
        matcher = _matcher(self._trie, source, refusal)
        find_forced = partial(forced_token, self._trie) if kind == "grammar" else None
        opening = find_forced(matcher.deep_copy()) if find_forced else matcher.compute_ff_tokens()
        matcher.compute_bitmask()  # The first mask is the dearest, and the copies share what it leaves in the lexer.
        if matcher.is_error():
            raise refusal(_summary(matcher.get_error()))
        return CompiledConstraint(matcher, self.vocab_size, self._trie.eos_tokens, opening, find_forced)


class Grammar:
    """One sequence's place in its constraint. Only `advance` moves it."""

    def __init__(self, compiled: CompiledConstraint, stop_tokens: frozenset[int]) -> None:
        self._find_forced = compiled.find_forced
        self._matcher = compiled.matcher.deep_copy()
        self._vocab_size = compiled.vocab_size
        self._stop_tokens = stop_tokens
        self._stops = [token for token in stop_tokens if token < compiled.vocab_size]
        self._parser_stops = [token for token in compiled.parser_stops if token < compiled.vocab_size]
        # Guesses are tried on a copy. A parser that hits a limit stays failed, and a guess must not fail a request.
        self._scout: LLMatcher | None = None
        self._forced: dict[tuple[int, ...], list[int]] = {(): compiled.opening}
        """What `forced` has found since the last `advance`."""

    def allowed(self) -> NDArray[np.bool_]:
        """A mask of the tokens that may come next.

        Stop tokens are in it only where the text is complete. There they are the only choice, unless it may also
        grow, as a bare number may.
        """
        mask = self._only_choice(()) if self._is_forced(()) else self._mask(self._matcher)
        _raise_if_failed(self._matcher)
        return mask

    def advance(self, token: int) -> None:
        """Take an accepted token, which `allowed` must have offered."""
        if token in self._stop_tokens and self._matcher.is_accepting():
            return
        run = self.forced(())
        self._matcher.consume_token(token)
        _raise_if_failed(self._matcher)
        self._forced = {path[1:]: tokens for path, tokens in self._forced.items() if path[:1] == (token,)}
        if len(run) > _LONG_RUN and run[0] == token:
            self._forced[()] = run[1:]
        if self._scout is not None and not self._scout.consume_token(token):
            self._scout = None

    def skip(self, tokens: Sequence[int]) -> bool:
        """Begin after text that is already written, if the constraint allows it. Only before the first `advance`."""
        matcher = self._matcher.deep_copy()
        if matcher.try_consume_tokens(list(tokens)) < len(tokens) or matcher.is_error():
            return False
        self._matcher, self._scout, self._forced = matcher, None, {}
        return True

    def forced(self, path: Sequence[int]) -> list[int]:
        """The tokens that must follow the guesses `path`: none if there is a choice, or if `path` is not allowed."""
        path = tuple(path)
        if path not in self._forced:
            if path and self._in_long_run(path[:-1]):
                run = self.forced(path[:-1])
                self._forced[path] = run[1:] if run[0] == path[-1] else []
            else:
                with self._after(path) as scout:
                    if scout is None:
                        self._forced[path] = []
                    else:
                        self._forced[path] = (
                            self._find_forced(scout) if self._find_forced else scout.compute_ff_tokens()
                        )
        return self._forced[path]

    def allowed_after(self, path: Sequence[int]) -> NDArray[np.bool_] | None:
        """What `allowed` would give after the guesses `path`, or None if they break the grammar or end the text."""
        if self._is_forced(path):
            return self._only_choice(path)
        with self._after(path) as scout:
            if scout is None:
                return None
            mask = self._mask(scout)
            return None if scout.is_error() else mask

    def is_whole_after(self, path: Sequence[int]) -> bool:
        with self._after(path) as scout:
            return scout is not None and scout.is_accepting()

    def _in_long_run(self, path: Sequence[int]) -> bool:
        """llguidance works through all the forced text for each token of it. A long run is worked through once."""
        return len(self.forced(path)) > _LONG_RUN

    def _is_forced(self, path: Sequence[int]) -> bool:
        """Whether the mask is made here from the first forced token."""
        return bool(self.forced(path)) if self._find_forced else self._in_long_run(path)

    def _only_choice(self, path: Sequence[int]) -> NDArray[np.bool_]:
        mask = np.arange(self._vocab_size) == self.forced(path)[0]
        mask[self._stops] = False
        return mask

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


def _rewritten_and_measured(schema: dict[str, Any]) -> tuple[dict[str, Any], Sizes]:
    _check_bytes(schema)
    try:
        enforceable = rewritten(schema, _can_begin)
    except RecursionError:
        raise unenforceable("it nests too deeply") from None
    return enforceable, measure(enforceable)


def _check_bytes(schema: dict[str, Any]) -> None:
    """Raise InputError unless it is JSON within the limit. No more than that much of it is read."""
    size = 0
    try:
        for piece in json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, allow_nan=False).iterencode(schema):
            if (size := size + len(piece.encode())) > MAX_SCHEMA_BYTES:
                break
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The JSON schema is not JSON: {error}.") from error
    if size > MAX_SCHEMA_BYTES:
        raise InputError(f"The JSON schema has more bytes than the limit of {MAX_SCHEMA_BYTES:,}. Shorten it.")


def _schema_source(schema: dict[str, Any]) -> str:

    try:
        return LLMatcher.grammar_from_json_schema(json.dumps(schema, ensure_ascii=False), overrides=_LAYOUT)
    except ValueError as error:
        raise InputError(f"The JSON schema cannot be read: {_summary(str(error))}.") from error


def _matcher(trie: LLTokenizer, source: str, refusal: Callable[[str], InputError]) -> LLMatcher:

    # Verbose errors quote the text so far, which must stay out of logs.
    limits = LLParserLimits(max_items_in_row=_PARSER_ROW, verbose_errors=False)
    matcher = LLMatcher(trie, source, log_level=0, limits=limits)
    if matcher.is_error():
        raise refusal(_summary(matcher.get_error()))
    return matcher


def _can_begin(schema: dict[str, Any], text: str) -> bool:

    matcher = _matcher(LLTokenizer("byte", slices=[]), _schema_source(schema), unenforceable)
    return matcher.validate_tokens(list(text.encode())) == len(text)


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


def _raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise GenerationError(f"The constraint on the answer could not be followed: {_summary(matcher.get_error())}.")


def _summary(message: str) -> str:
    first, *rest = message.strip().split("\n")
    if first.startswith("NoExtension"):
        return "no text can complete it"
    if first.endswith("lexer error") and (lines := [line for line, mark in pairwise(rest) if mark.strip() == "^"]):
        return f"the syntax is wrong in {lines[0].partition('| ')[2][:100]}"
    if "regex parse error" in first and rest:
        causes = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
        return f"in the pattern {rest[0].strip()[:100]}, {causes[0] if causes else 'the syntax is wrong'}"
    if first.startswith("oneOf constraints"):  # Its own words recommend an option that writes invalid JSON.
        return "the branches of a oneOf do not differ by type or by a const, so a value could fit two"
    return first.partition("; following special tokens")[0].rstrip(".")[:300]
