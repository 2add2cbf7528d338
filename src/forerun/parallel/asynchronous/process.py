"""The asynchronous drafter's process. A thread would take turns with the target at the interpreter's lock."""

import os
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.drafters.model_spec import DraftModelSpec
from forerun.paging.layout import CacheSizes
from forerun.parallel.asynchronous.drafter import first_expectation
from forerun.parallel.asynchronous.speculation_cache import Report, SpeculationCache
from forerun.parallel.placement import Placement
from forerun.runtime.cost import PassCost
from forerun.sampling.grammar import GrammarCompiler
from forerun.sampling.sampler import Sampler
from forerun.sampling.stages import start_grammar
from forerun.speculation.guard import guarded
from forerun.speculation.sequence import SequenceState
from forerun.startup.loader import ModelLoader
from forerun.step import Admission

_OUTCOMES = 15  # candidates for each node beyond a fixed shape's own: they are the outcomes to prepare for


class DraftingProcess:
    connection: Connection

    def prepare(self, config: EngineConfig, placement: Placement, target: Checkpoint) -> None:
        """What can be done while the target loads."""
        self._loader = ModelLoader(config, placement.occupy(config.backend))
        self._tokenizer = target.load_tokenizer()

    def load(self, spec: DraftModelSpec, vocab_size: int, sizes: CacheSizes) -> tuple[str, PassCost | None]:
        """`vocab_size` is the target's."""
        shape = spec.config.speculation.shape
        spec.width += _OUTCOMES if shape else 0
        drafter = spec.load_alone(self._tokenizer, sizes, self._loader.load_draft_model)
        expected = first_expectation(shape)
        safe, recurrent = guarded(drafter, vocab_size), spec.model.state_bytes > 0
        self._cache = SpeculationCache(safe, expected, lambda: self._report(None), keeps_subtree=not recurrent)
        self._grammars = GrammarCompiler(self._tokenizer, vocab_size)
        return drafter.name, drafter.cost

    def serve(self) -> None:
        """Obey `AsyncDrafter`'s messages, and run ahead between them. Reports go out as if they were results."""
        inbox: SimpleQueue[list[tuple[Any, ...]]] = SimpleQueue()
        threading.Thread(target=self._read, args=(inbox,), daemon=True).start()
        while True:
            reports = self._cache.advance() if inbox.empty() else []
            if not reports:
                reports = [report for message in inbox.get() for report in self._obey(*message)]
            if reports:
                self._report(reports)

    def _report(self, reports: list[Report] | None) -> None:
        """None says that the next will be long in coming."""
        self.connection.send((reports, None))

    def _read(self, inbox: SimpleQueue[list[tuple[Any, ...]]]) -> None:
        """On a thread of its own, so that a large message is taken in during a pass."""
        with suppress(EOFError, OSError):
            while True:
                inbox.put(self.connection.recv())
        os._exit(0)

    def _obey(self, method: str, *arguments: Any) -> list[Report]:
        if method == "admit":
            arguments = (self._mirror(*arguments),)
        return getattr(self._cache, method)(*arguments) or []

    def _mirror(self, admission: Admission) -> SequenceState:
        """With the target's noise, penalties and grammar, it foresees sampled tokens as it does greedy ones."""
        return SequenceState(
            admission, Sampler(admission, start_grammar(self._grammars, admission)), list(admission.tokens)
        )
