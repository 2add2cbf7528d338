"""The engine as its callers see it."""

import itertools
import logging
import random
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from forerun.config import EngineConfig, SamplingParams
from forerun.config.room import ALONE, Room
from forerun.config.sampling import checked_copy
from forerun.config.scope import NO_SCOPE, Scope
from forerun.config.structural_tags import StructuralTags
from forerun.engine.core import EngineCore, EngineStats
from forerun.engine.executor import Executor
from forerun.engine.executor import start_executor as start_usual_executor
from forerun.engine.idle import IdleTask, note_request
from forerun.engine.limits import Limits
from forerun.engine.preparation import Preparer
from forerun.engine.request import Request
from forerun.engine.thread import EngineThread
from forerun.errors import InputError
from forerun.outputs import Update
from forerun.sampling.grammar import GrammarCompiler
from forerun.sampling.stages import continue_after
from forerun.step import Admission
from forerun.text.tokenizer import Tokenizer, read_chat_template

if TYPE_CHECKING:
    from forerun.checkpoints.checkpoint import Checkpoint

logger = logging.getLogger("forerun.engine")


class Engine:
    """Loads a model and runs requests on a thread of its own. Any thread may call any method.

    It stops at `close`, when nothing refers to it any more, or when Python exits.
    """

    def __init__(
        self,
        config: EngineConfig,
        start_executor: Callable[[EngineConfig, "Checkpoint", Tokenizer], Executor] | None = None,
        create_learner: Callable[[EngineConfig, Tokenizer, "Checkpoint", Executor], IdleTask] | None = None,
        room: Room = ALONE,
    ) -> None:
        """`create_learner` is called, before any request, if the worker has set memory aside for learning."""
        # Cheapest first, imports too, so that an error comes as early as it can be known.
        template = None if config.chat_template is None else read_chat_template(config.chat_template)
        from forerun.checkpoints.speculators import open_target

        config, checkpoint = open_target(config)
        if checkpoint.dummy:
            logger.warning("The weights are random (load_format 'dummy'): the text is noise, and speculation is off.")
        if checkpoint.gguf and config.load_format == "safetensors":
            raise InputError(f"load_format is 'safetensors', but {config.model} is GGUF. Leave load_format out.")
        from forerun.checkpoints.generation_config import suppressed_tokens
        from forerun.runtime.spec import read_spec

        spec = read_spec(checkpoint)
        config.context_for(spec.context)  # for its refusal
        self.generation_config: dict[str, Any] = checkpoint.generation_config
        self.vocab_size: int = spec.vocab_size
        self.tokenizer = checkpoint.load_tokenizer(template)
        ends = {*checkpoint.eos_tokens, self.tokenizer.eos_token}
        self.eos_tokens = frozenset(token for token in ends if token is not None and 0 <= token < spec.vocab_size)
        suppressed = suppressed_tokens(checkpoint.name, self.generation_config, self.eos_tokens)
        self._suppressed = tuple(token for token in suppressed if 0 <= token < spec.vocab_size)

        from forerun.ops.devices import with_device_defaults

        self.config = config = with_device_defaults(config)
        executor = (start_executor or partial(start_usual_executor, room=room))(config, checkpoint, self.tokenizer)
        self.info = executor.info
        self.limits = Limits(
            spec.vocab_size, self.info.max_model_len, self.info.pages, config.max_logprobs, spec.context
        )
        self.grammars = GrammarCompiler(self.tokenizer, spec.vocab_size)
        lookup = config.speculation if "lookup" in self.info.drafters else None
        self.preparer = Preparer(self.tokenizer, spec.vocab_size, self.grammars, lookup)
        self._seeds = random.Random(config.seed)
        self._sequence_ids = itertools.count()
        try:
            learner = None
            if create_learner and self.info.learning_bytes:
                learner = create_learner(config, self.tokenizer, checkpoint, executor)
        except BaseException:
            executor.close()
            raise
        self._thread = EngineThread(EngineCore(config, executor, self.tokenizer, self.eos_tokens), learner)
        weakref.finalize(self, _stop_unused, self._thread)

    @property
    def failure(self) -> str | None:
        """Why the engine died, if it did. Its open requests have then ended with "error", and it takes no more."""
        return self._thread.failure

    def submit(
        self,
        token_ids: Iterable[int],
        params: SamplingParams,
        on_update: Callable[[Update], None],
        trace: bool = False,
        scope: Scope = NO_SCOPE,
    ) -> Request:
        """Check a request and start it. `on_update` runs on the engine's thread, so it must be quick."""
        request = self.prepare(token_ids, params, on_update, trace, scope=scope)
        self.start([request])
        return request

    def prepare(
        self,
        token_ids: Iterable[int],
        params: SamplingParams,
        on_update: Callable[[Update], None],
        trace: bool = False,
        structural_tags: StructuralTags | None = None,
        scope: Scope = NO_SCOPE,
    ) -> Request:
        """The first half of `submit`, which raises its `InputError`s: a batch can be checked before any of it runs.

        All the work that grows with a request, other than the model's, is done here, on the caller's thread.
        """
        note_request()
        params = checked_copy(params)
        prompt = self.limits.checked_prompt(token_ids, params)
        self.limits.check_params(params)
        compiled_constraint = params.constraint and self.preparer.compiled(params.constraint, scope)
        if compiled_constraint and structural_tags and structural_tags.begun:
            continue_after(compiled_constraint.start(frozenset()), structural_tags.begun)
        compiled_triggers = structural_tags and structural_tags.compiled(partial(self.preparer.compiled, scope=scope))
        prediction = self.preparer.prediction(params)
        ngram_table = self.preparer.ngram_table(prediction, prompt, params)
        seed = self._seeds.getrandbits(63) if params.seed is None else params.seed
        stop_tokens = frozenset(params.stop_token_ids or ()).union(() if params.ignore_eos else self.eos_tokens)
        # Only the first sample scores the prompt. If none is to write a token, the others do not run at all.
        shares_scores = params.n > 1 and params.prompt_logprobs is not None and params.max_tokens != 0
        later_params = replace(params, prompt_logprobs=None) if shares_scores else params
        admissions = [
            Admission(
                sequence_id=next(self._sequence_ids),
                tokens=prompt,
                prompt_length=len(prompt),
                max_length=self.limits.max_length(len(prompt), params),
                params=later_params if index else params,
                seed=seed,
                sample_index=index,
                stop_tokens=stop_tokens,
                prediction=prediction,
                trace=bool(trace),
                structural_tags=structural_tags,
                suppressed_tokens=self._suppressed,
                scope=scope,
                compiled_constraint=compiled_constraint,
                compiled_triggers=compiled_triggers,
                ngram_table=ngram_table,
            )
            for index in range(params.n)
        ]
        return Request(admissions, on_update, self._thread.abort)

    def start(self, requests: Sequence[Request]) -> None:
        """The second half: queue prepared requests, each once, together and in order."""
        self._thread.add(list(requests))

    def stats(self) -> EngineStats:
        return self._thread.stats()

    def reset_prefix_cache(self) -> None:
        """Forget every cached prefix, the drafter's and those on disk too. It waits for the step that is under way."""
        self._thread.reset_prefix_cache()

    def close(self) -> None:
        """End open requests with "abort" and free the models."""
        self._thread.stop(wait=True)


def _stop_unused(thread: EngineThread) -> None:
    """Any thread may collect an engine as garbage, even a background thread for which the learner will then wait."""
    thread.stop(wait=not threading.current_thread().daemon)
