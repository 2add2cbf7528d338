"""A grammar for an answer in stages: free thoughts within a budget, and then a constraint or calls that cue one."""

import codecs
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from forerun.config.structural_tags import Begun, StructuralTags, Tokens
from forerun.errors import GenerationError, InputError
from forerun.sampling.grammar import CompiledConstraint, Grammar, GrammarCompiler
from forerun.step import Admission

_TAIL = 512  # bytes, more than any cue looks back
_START = b"\0"
_MOST_OVERDRAWN = 3  # tokens past the budget, to finish a character

Mask = NDArray[np.bool_]


@dataclass(frozen=True, slots=True)
class _Place:
    stage: Literal["opening", "thinking", "free", "held", "call"]
    forced: Tokens = ()
    """What must be written before the stage goes on."""
    tail: bytes = _START
    thought: int = 0
    """Tokens of thoughts so far."""
    grammar: Grammar | None = None
    within: Tokens = ()
    """The tokens that `grammar` has not been advanced by."""


class StagedGrammar:
    """It has the methods of a `Grammar`, but gives no mask where any token may come, or any but a stop token.

    A place depends on the tokens before it alone, so a guess is judged exactly as the written token would be.
    """

    def __init__(
        self,
        structural_tags: StructuralTags,
        grammar: Grammar | None,
        cued: Sequence[CompiledConstraint],
        stop_tokens: frozenset[int],
        vocab_size: int,
        token_bytes: Callable[[int], bytes],
    ) -> None:
        self._thinking = structural_tags.thinking
        self._triggers = list(zip(structural_tags.triggers, cued, strict=True))
        self._cues = tuple({trigger.cue for trigger in structural_tags.triggers})
        self._grammar = grammar
        self._stop_tokens = stop_tokens
        self._vocab_size = vocab_size
        self._token_bytes = token_bytes
        self._unused: dict[CompiledConstraint, Grammar] = {}
        """Parsers for calls that only guesses have begun."""
        start = _Place("held" if grammar else "free", grammar=grammar)
        if self._thinking:
            start = _Place("thinking" if self._thinking.is_open else "opening")
        self._places: dict[Tokens, _Place] = {(): start}

    def allowed(self) -> Mask | None:
        return self.allowed_after(())

    def allowed_after(self, path: Sequence[int]) -> Mask | None:
        place = self._after(tuple(path))
        if place.forced:
            return np.arange(self._vocab_size) == place.forced[0]
        if place.grammar is not None:
            return place.grammar.allowed_after(place.within) if place.within else place.grammar.allowed()
        if self._thinking and self._grammar and place.stage == "opening":
            return self._grammar.allowed() | (np.arange(self._vocab_size) == self._thinking.opening[0])
        return None

    def may_end_after(self, path: Sequence[int]) -> bool:
        """Whether a stop token may come. To ban those few needs no mask, which would slow every token of thoughts."""
        must_close = self._thinking is not None and (self._thinking.must_close or self._grammar is not None)
        return not must_close or self._after(tuple(path)).stage != "thinking"

    def forced(self, path: Sequence[int]) -> list[int]:
        place = self._after(tuple(path))
        if place.forced or place.grammar is None:
            return list(place.forced)
        return place.grammar.forced(place.within)

    def advance(self, token: int) -> None:
        place = self._after((token,))
        if place.grammar is not None:
            self._unused = {compiled: each for compiled, each in self._unused.items() if each is not place.grammar}
            for taken in place.within:
                place.grammar.advance(taken)
        self._places = {(): replace(place, within=())}

    def _after(self, path: Tokens) -> _Place:
        if path not in self._places:
            self._places[path] = self._step(self._after(path[:-1]), path[-1])
        return self._places[path]

    def _step(self, place: _Place, token: int) -> _Place:
        if place.forced:
            return replace(place, forced=place.forced[1:])
        if place.grammar is not None:
            within = (*place.within, token)
            is_over = place.stage == "call" and place.grammar.is_whole_after(within)
            return _Place("free", thought=place.thought) if is_over else replace(place, within=within)
        tail = (place.tail + self._token_bytes(token))[-_TAIL:]
        if place.stage == "opening":
            return self._opening(token, tail, place.thought)
        if place.stage == "thinking":
            return self._thinking_on(tail, place.thought + 1)
        if self._thinking and self._thinking.anywhere and tail.endswith(self._thinking.opener):
            return self._thinking_on(_START, place.thought)
        return self._cued(tail, place.thought)

    def _opening(self, token: int, tail: bytes, thought: int) -> _Place:
        assert self._thinking
        if self._grammar is not None:
            if token == self._thinking.opening[0] and not self._grammar.allowed()[token]:
                return _Place("thinking", forced=self._thinking.opening[1:])
            return _Place("held", grammar=self._grammar, within=(token,))
        written = tail.removeprefix(_START).lstrip()
        if written.startswith(self._thinking.opener):
            return self._thinking_on(_START, thought)
        place = self._cued(tail, thought)
        may_open = place.stage == "free" and self._thinking.opener.startswith(written)
        return _Place("opening", tail=tail, thought=thought) if may_open else place

    def _thinking_on(self, tail: bytes, thought: int) -> _Place:
        thinking = self._thinking
        assert thinking
        if thinking.closer in tail:
            return self._answering(thought, thinking.gap if self._grammar and tail.endswith(thinking.closer) else ())
        # Ordinary tokens that spell the closer could run past its bracket, into what the constraint must hold.
        if (
            self._grammar
            and len(thinking.closing) > 1
            and tail.endswith(b"".join(map(self._token_bytes, thinking.closing[:-1])))
        ):
            return self._answering(thought, (thinking.closing[-1], *thinking.gap))
        overdrawn = -1 if thinking.budget is None else thought - thinking.budget
        if overdrawn >= _MOST_OVERDRAWN or (overdrawn >= 0 and not _ends_inside_character(tail)):
            return self._answering(thought, thinking.cutoff)
        return _Place("thinking", tail=tail, thought=thought)

    def _answering(self, thought: int, forced: Tokens) -> _Place:
        """Without a constraint another block may follow, which shares the budget."""
        return _Place("held" if self._grammar else "opening", forced, thought=thought, grammar=self._grammar)

    def _cued(self, tail: bytes, thought: int) -> _Place:
        for trigger, compiled in self._triggers if tail.endswith(self._cues) else ():
            if tail.endswith(trigger.cue) and re.search(trigger.before + rb"\Z", tail.removesuffix(trigger.cue), re.S):
                if compiled not in self._unused:
                    self._unused[compiled] = compiled.start(self._stop_tokens)
                grammar = self._unused[compiled]
                return _Place("call", trigger.forced, thought=thought, grammar=grammar, within=trigger.begun)
        return _Place("free", tail=tail, thought=thought)


def start_grammar(grammars: GrammarCompiler, admission: Admission) -> Grammar | StagedGrammar | None:
    """A sequence's grammar, if it has a constraint or structural tags. What is not compiled yet is compiled here."""
    constraint, structural_tags, grammar = admission.params.constraint, admission.structural_tags, None
    try:
        if constraint is not None:
            grammar = (admission.compiled_constraint or grammars.compile(constraint)).start(admission.stop_tokens)
        if grammar and structural_tags and structural_tags.begun:
            continue_after(grammar, structural_tags.begun)
        if structural_tags is None or not (structural_tags.thinking or structural_tags.triggers):
            return grammar
        cued = admission.compiled_triggers or structural_tags.compiled(grammars.compile)
    except InputError as error:
        raise GenerationError(str(error)) from error
    token_bytes = grammars.tokenizer.token_bytes
    return StagedGrammar(structural_tags, grammar, cued, admission.stop_tokens, grammars.vocab_size, token_bytes)


def continue_after(grammar: Grammar, begun: Begun) -> None:
    if not grammar.skip(begun.tokens) and begun.must_fit:
        raise InputError(
            "The message to continue begins a JSON value that cannot fit the schema. Change one of the two.",
            param="messages",
        )


def _ends_inside_character(text: bytes) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    decoder.decode(text[-4:])
    return bool(decoder.getstate()[0])
