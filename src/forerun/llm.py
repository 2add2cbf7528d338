"""The Python API, under vLLM's names."""

import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from numbers import Number
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from tqdm import tqdm

from forerun.chat.answer import AnswerReader
from forerun.chat.defaults import RAW_MAX_TOKENS, SamplingDefaults
from forerun.chat.enforcement import naming_the_tool
from forerun.chat.request import ChatRequest
from forerun.chat.template import ChatTemplate
from forerun.chat.turn import Turn, next_turn
from forerun.compat.engine_args import EngineArgs
from forerun.compat.vllm import engine_config, require_plain_request
from forerun.config import EngineConfig, SamplingParams
from forerun.config.room import ALONE, Room
from forerun.config.sampling import defaults_in
from forerun.config.scope import NO_SCOPE
from forerun.engine import Engine, Executor, Request
from forerun.engine.idle import IdleTask
from forerun.errors import GenerationError, InputError
from forerun.logs import show_notices
from forerun.outputs import RequestOutput, Update
from forerun.text.prompts import Prompt, encode_prompt
from forerun.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from forerun.checkpoints.checkpoint import Checkpoint

logger = logging.getLogger("forerun.llm")

Messages = Sequence[Mapping[str, Any]]
OnUpdate = Callable[[Update], None]
OneOrEach = SamplingParams | Sequence[SamplingParams] | None

_SECONDS_BEFORE_PROGRESS = 2.0
_SECONDS_BETWEEN_REDRAWS = 1.0


class Prepared(NamedTuple):
    """A request that has passed its checks and has not started."""

    request: Request
    text: str | None
    readers: Sequence[AnswerReader] = ()
    """A chat has one for each sample."""

    def new_output(self, request_id: str) -> RequestOutput:
        samples = self.request.admissions
        return RequestOutput.start(list(samples[0].tokens), len(samples), self.text, request_id)


class LLM:
    """A model, loaded and ready to write. Its arguments are the engine's settings (`forerun.config.EngineConfig`).

    Threads may share one, and their requests then share its batches. Ctrl-C aborts the requests of the interrupted call
    only. Its memory is freed by `close`, at the end of a `with` block, or when it is dropped. It does not survive
    `fork`.
    """

    engine: Engine
    """The engine, which runs on its own thread. Any thread may call it.

    `submit(token_ids, params, on_update, trace=False)` checks and starts a request, and returns a handle whose
    `abort()` takes effect within a step. `on_update` runs on the engine's thread and must not block; if it raises,
    its request is aborted. `stats()` gives the samples running and waiting, pages used, preemptions, prefix-cache
    queries and hits, and seconds spent. `failure` is None, or why the engine died. `tokenizer`, `config`, `info`,
    `generation_config` and `vocab_size` say what was loaded.
    """

    def __init__(self, model: str | os.PathLike[str], **arguments: Any) -> None:
        show_notices()
        self._adopt(start_engine(engine_config(model=model, **arguments)))

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        """Load a model with the settings of an `EngineArgs`."""
        return cls(**vars(engine_args))

    @classmethod
    def around(cls, engine: Engine) -> Self:
        """For Forerun's own fronts, which have checked settings or an executor of their own."""
        llm = cls.__new__(cls)
        llm._adopt(engine)
        return llm

    def _adopt(self, engine: Engine) -> None:
        self.engine = engine
        self._request_ids = itertools.count()
        self._users_tokenizer: Any = None

    @cached_property
    def template(self) -> ChatTemplate:
        """For Forerun's own fronts, which turn conversations into tokens themselves."""
        return self._new_template(None)

    @property
    def _defaults(self) -> SamplingDefaults:
        return SamplingDefaults(defaults_in(self.engine.generation_config))

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: OneOrEach = None,
        *,
        use_tqdm: bool = True,
        lora_request: None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Continue a prompt, or each of a list, and return a list of `RequestOutput` in order.

        A prompt is text, token ids (a list, or a 1-D tensor or array), `TextPrompt(prompt=text)` or
        `TokensPrompt(prompt_token_ids=ids)`. The last two are dictionaries, which may also have a `cache_salt`: calls
        share cached prefixes only if they have the same salt, or none. `sampling_params` is one `SamplingParams` or one
        for each prompt, and by default `get_default_sampling_params()`. With `use_tqdm`, a batch that lasts over two
        seconds shows a progress bar. vLLM's `lora_request` and `priority` are taken only where they change nothing.

        All prompts are checked before any runs. A request that fails while it runs has its `error` set. If they all do,
        `GenerationError` is raised instead.
        """
        require_plain_request(lora_request=lora_request, priority=priority)
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        return self._run(_as_batch(prompts), self.prepare, params, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: OneOrEach = None,
        use_tqdm: bool = True,
        lora_request: None = None,
        *,
        priority: int | Sequence[int] | None = None,
        chat_template_content_format: str = "auto",
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        thinking_token_budget: int | None = None,
        cache_salt: str | None = None,
    ) -> list[RequestOutput]:
        """Answer a conversation, or each of a list, as `generate` does prompts.

        The keyword arguments mean what they do in a request to the server, and `chat_template` replaces the model's for
        this call. Without `sampling_params`, it samples as the model recommends and writes to the end of the answer.
        Beside its `text`, each sample has that text read into `reasoning`, `content` and `tool_calls`.
        """
        require_plain_request(lora_request=lora_request, priority=priority, content_format=chat_template_content_format)
        template = self.template if chat_template is None else self._new_template(chat_template)
        scope = NO_SCOPE.within(cache_salt)

        def prepare(conversation: Any, params: SamplingParams, on_update: OnUpdate) -> Prepared:
            request = ChatRequest.read(
                conversation,
                params,
                tools=tools,
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
                reasoning_effort=reasoning_effort,
                thinking_token_budget=thinking_token_budget,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                chat_template_kwargs=chat_template_kwargs,
            )
            turn = next_turn(template, request)
            with naming_the_tool(request, self.engine.grammars.compile):
                checked = self.engine.prepare(
                    turn.prompt.tokens(), turn.params, on_update, False, turn.structural_tags, scope
                )
            return Prepared(checked, turn.prompt.text, [turn.new_reader() for _ in range(turn.params.n)])

        params = self._defaults.params({}) if sampling_params is None else sampling_params
        is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        return self._run(messages if is_batch else [messages], prepare, params, use_tqdm)

    def stream(self, prompt: Prompt, params: SamplingParams | None = None, trace: bool = False) -> Iterator[Update]:
        """Check a prompt now, and return an iterator of `Update` that runs it. Closing or dropping that aborts it.

        A failure comes as a last update with an `error`. With `trace`, each update carries its step's tree.
        """
        updates: SimpleQueue[Update] = SimpleQueue()
        params = self.get_default_sampling_params() if params is None else params
        return self._follow(self.prepare(prompt, params, updates.put, trace).request, updates)

    def prepare(self, prompt: Prompt, params: SamplingParams, on_update: OnUpdate, trace: bool = False) -> Prepared:
        """For Forerun's own fronts: tokenize and check a raw prompt."""
        text, tokens = encode_prompt(self.engine.tokenizer, prompt)
        scope = NO_SCOPE.within(prompt.get("cache_salt") if isinstance(prompt, Mapping) else None)
        return Prepared(self.engine.prepare(tokens, params, on_update, trace, scope=scope), text)

    def stream_turn(self, turn: Turn, trace: bool = False) -> Iterator[Update]:
        """`stream` for Forerun's own fronts, which read the updates with the turn's `new_reader`."""
        updates: SimpleQueue[Update] = SimpleQueue()
        return self._follow(
            self.engine.prepare(turn.prompt.tokens(), turn.params, updates.put, trace, turn.structural_tags), updates
        )

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer. It is a copy, so its settings do not reach the engine."""
        if self._users_tokenizer is None:
            self._users_tokenizer = self.engine.tokenizer.copy_hf()
        return self._users_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """The settings that the model's `generation_config.json` recommends, with 16 tokens unless it sets a limit.

        A call with no others uses them. A `SamplingParams` that is given is used as it is, with its own defaults.
        """
        return self._defaults.params({}, RAW_MAX_TOKENS)

    def reset_prefix_cache(self) -> None:
        """Forget all cached prefixes, this model's on disk too."""
        self.engine.reset_prefix_cache()

    def close(self) -> None:
        """Abort open requests and free the models now, rather than when this object is dropped."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _new_template(self, source: str | None) -> ChatTemplate:
        return ChatTemplate.configured(self.engine.tokenizer, self.engine.config, source=source)

    def _follow(self, request: Request, updates: SimpleQueue[Update]) -> Iterator[Update]:
        unfinished = len(request.admissions)
        try:
            self.engine.start([request])
            while unfinished:
                update = updates.get()
                unfinished -= update.finish_reason is not None
                yield update
        finally:
            request.abort()

    def _run(
        self,
        prompts: Sequence[Any],
        prepare: Callable[[Any, SamplingParams, OnUpdate], Prepared],
        sampling_params: SamplingParams | Sequence[SamplingParams],
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        finished: SimpleQueue[RequestOutput] = SimpleQueue()
        outputs: list[RequestOutput] = []
        batch: list[Prepared] = []

        def fold(place: int, update: Update) -> None:
            # On the engine's thread: waking the caller at every step would make the two fight for the interpreter.
            outputs[place].add(update)
            if readers := batch[place].readers:
                readers[update.index].fold(update, outputs[place].outputs[update.index])
            if outputs[place].finished:
                finished.put(outputs[place])

        for place, params in enumerate(_one_for_each(sampling_params, len(prompts))):
            try:
                batch.append(prepare(prompts[place], params, partial(fold, place)))
            except InputError as error:
                if len(prompts) == 1:
                    raise
                raise InputError(f"At index {place} of the batch: {error}") from None
            outputs.append(batch[-1].new_output(str(next(self._request_ids))))
        requests = [each.request for each in batch]
        try:
            self.engine.start(requests)
            _wait(finished, len(outputs), show_progress=bool(use_tqdm) and len(outputs) > 1)
        except BaseException:  # Ctrl-C, above all.
            for request in requests:
                request.abort()
            raise
        _report_failures(outputs)
        return outputs


def start_engine(config: EngineConfig, room: Room = ALONE) -> Engine:
    """An engine that learns while it is idle, if the settings say so."""
    return Engine(config, create_learner=_create_learner, room=room)


def _create_learner(config: EngineConfig, tokenizer: Tokenizer, checkpoint: "Checkpoint", worker: Executor) -> IdleTask:
    from forerun.training.learner import Learner
    from forerun.worker import Worker

    assert isinstance(worker, Worker)  # The settings allow learning only in one process.
    return Learner(config, tokenizer, checkpoint, worker)


def _as_batch(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)  # a tensor or an array
    if not isinstance(batch, list):
        return [prompts]
    is_one_prompt = batch and (isinstance(batch[0], Number) or getattr(batch[0], "ndim", None) == 0)
    return [batch] if is_one_prompt else batch


def _one_for_each(sampling_params: Any, count: int) -> Sequence[Any]:
    if not isinstance(sampling_params, list | tuple):
        return [sampling_params] * count
    if len(sampling_params) != count:
        raise InputError(
            f"There are {count:,} prompts but {len(sampling_params):,} SamplingParams. Give one, or one for each."
        )
    return sampling_params


def _wait(finished: SimpleQueue[RequestOutput], count: int, show_progress: bool) -> None:
    # A batch's prompts tend to finish together, so the bar is also redrawn while none does.
    with tqdm(
        total=count, unit="prompt", delay=_SECONDS_BEFORE_PROGRESS, miniters=0, smoothing=0, disable=not show_progress
    ) as progress:
        while count:
            try:
                finished.get(timeout=_SECONDS_BETWEEN_REDRAWS if show_progress else None)
            except Empty:
                progress.update(0)
            else:
                progress.update()
                count -= 1


def _report_failures(outputs: list[RequestOutput]) -> None:
    errors = [output.error for output in outputs if output.error is not None]
    if not errors:
        return
    if all(sample.finish_reason == "error" for output in outputs for sample in output.outputs):
        raise GenerationError(errors[0])
    logger.warning(
        "%d of %d requests failed and have their `error` set. The first: %s", len(errors), len(outputs), errors[0]
    )
