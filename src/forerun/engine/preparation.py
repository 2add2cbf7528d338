"""The work on a request that the thread that submits it does, so that the engine's thread need not."""

import logging
from weakref import WeakValueDictionary

from forerun.config import SamplingParams
from forerun.config.scope import NO_SCOPE, Scope
from forerun.config.speculation import HAS_COMPILED_TREES, SpeculationConfig
from forerun.config.structured import Constraint
from forerun.sampling.grammar import CompiledConstraint, GrammarCompiler
from forerun.text.tokenizer import Tokenizer

if HAS_COMPILED_TREES:
    from forerun.speculation._trees import NgramTable

logger = logging.getLogger("forerun.engine")

_SHORT_TEXT = 256  # tokens, which lookup indexes in about 0.1 ms; a batch of such prompts need not hold their tables


class Preparer:
    """Any thread may call it. `lookup` has lookup's settings, if that drafter is in use."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, grammars: GrammarCompiler, lookup: SpeculationConfig | None
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._grammars = grammars
        self._lookup = lookup
        self._warned = False
        self._compiled: WeakValueDictionary[tuple[Scope, str], CompiledConstraint] = WeakValueDictionary()

    def compiled(self, constraint: Constraint, scope: Scope = NO_SCOPE) -> CompiledConstraint:
        """A scope's open requests with one constraint, such as the prompts of a batch, share it."""
        key = scope, repr(constraint)
        if (compiled := self._compiled.get(key)) is None:
            compiled = self._compiled[key] = self._grammars.compile(constraint)
        return compiled

    def prediction(self, params: SamplingParams) -> list[int]:
        if not params.prediction:
            return []
        if self._lookup is None and not self._warned:
            self._warned = True
            logger.warning("A request has a prediction, but these settings turn off lookup, which alone reads it.")
        tokens = self._tokenizer.encode(params.prediction, add_special_tokens=False)
        return [token for token in tokens if token < self._vocab_size]

    def ngram_table(self, prediction: list[int], prompt: list[int], params: SamplingParams) -> "NgramTable | None":
        may_guess = params.speculate and (params.max_tokens is None or params.max_tokens > 1)
        if not (self._lookup and may_guess and HAS_COMPILED_TREES) or len(prediction) + len(prompt) <= _SHORT_TEXT:
            return None
        return NgramTable(prediction, prompt, self._lookup.prompt_lookup_min, self._lookup.prompt_lookup_max)
