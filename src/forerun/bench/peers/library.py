"""The transformers library's `generate`: plain, assisted by a draft model, and with its lookup."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from forerun.bench.machine import on_all_cores
from forerun.bench.mode import WARM_UP, Mode, Question, Reply, changed_settings
from forerun.chat.template import ChatTemplate
from forerun.checkpoints.source import Hub
from forerun.config import EngineConfig
from forerun.engine import Engine
from forerun.errors import GenerationError, ModelError

NAME = "transformers"

_SAMPLING = ("temperature", "top_p", "top_k", "min_p")
_KNOWN = (*_SAMPLING, "max_tokens", "min_tokens", "seed", "ignore_eos", "repetition_penalty")
_LOOKUP_TOKENS = 10  # what its documentation suggests


def transformers_modes(engine: Engine, device: torch.device, draft_model: str | None) -> dict[str, Mode]:
    """They run the engine's model, unquantized, on the tokens that the engine would be given."""
    config = engine.config
    model = _load(config.model, config.revision, config, device)
    modes: dict[str, Mode] = {NAME: _Generate(engine, model)}
    if draft_model is not None:
        assistant = _load(draft_model, config.speculation.revision, config, device)
        if assistant.config.vocab_size == model.config.vocab_size:
            modes[f"{NAME} assisted"] = _Generate(engine, model, assistant_model=assistant)
    return modes | {f"{NAME} lookup": _Generate(engine, model, prompt_lookup_num_tokens=_LOOKUP_TOKENS)}


def _load(name: str, revision: str | None, config: EngineConfig, device: torch.device) -> Any:
    from transformers import AutoModelForCausalLM

    load: Callable[..., Any] = AutoModelForCausalLM.from_pretrained
    where = {"revision": revision, **vars(Hub.of(config))}
    try:
        return load(name, **where, dtype=config.dtype, use_safetensors=True, trust_remote_code=False).to(device)
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise ModelError(f"transformers cannot load {name}, so it cannot be a peer: {error}") from None


class _Clock:
    """A streamer for `generate`, which hands it the prompt first and then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.counts: list[int] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        self.counts.append(tokens.numel())

    def end(self) -> None:
        pass


class _Generate(Mode):
    batches = False  # assisted and lookup decoding take one prompt at a time

    def __init__(self, engine: Engine, model: Any, **guessing: Any) -> None:
        self._engine = engine
        self._template = ChatTemplate.configured(engine.tokenizer, engine.config)
        self._model = model
        self._guessing = guessing

    def check(self, question: Question) -> None:
        changed_settings(question.params, _KNOWN, NAME)

    def answer(self, questions: Sequence[Question]) -> list[Reply]:
        try:
            return [on_all_cores(self._generate, question) for question in questions]
        except (RuntimeError, ValueError, IndexError) as error:
            raise GenerationError(f"The peer {NAME} failed: {error}") from None

    def warm_up(self) -> None:
        self.answer([WARM_UP])

    def _generate(self, question: Question) -> Reply:
        params, tokenizer = question.params, self._engine.tokenizer
        prompt = self._template.encode(question.messages, question.raw)
        room = self._engine.info.max_model_len - len(prompt)
        most = min(params.max_tokens or room, room)
        sampling = {name: getattr(params, name) for name in _SAMPLING} | {"top_k": max(params.top_k, 0)}
        ends = sorted(self._engine.eos_tokens)
        tokens, clock = torch.tensor([prompt], device=self._model.device), _Clock()
        torch.manual_seed(params.seed or 0)
        asked = time.perf_counter()
        written = self._model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=most,
            min_new_tokens=most if params.ignore_eos else params.min_tokens or None,
            repetition_penalty=params.repetition_penalty,
            eos_token_id=ends or None,
            pad_token_id=ends[0] if ends else 0,
            do_sample=params.temperature > 0,
            streamer=clock,
            **(sampling if params.temperature > 0 else {}),
            **self._guessing,
        )[0, len(prompt) :].tolist()
        times = asked, clock.times[1], clock.times[-1]
        return Reply(tokenizer.decode(written), len(written), len(prompt), *times, first_tokens=clock.counts[1])
