"""A model that writes text: an engine, with what turns requests into its prompts."""

import logging

from forerun.config import EngineConfig
from forerun.config.room import Room
from forerun.llm import start_engine
from forerun.paging.layout import PAGE_SLOTS
from forerun.sampling.grammar import GrammarCompiler
from forerun.server.logs import log_settings
from forerun.server.metrics import ModelMetrics
from forerun.server.models.base import Model
from forerun.server.prompts import Prompter
from forerun.server.settings import ModelConfig

logger = logging.getLogger(__name__)


class LanguageModel(Model):
    kind, purpose = "generate", "writes text, at /v1/chat/completions and the like"
    libraries = ("forerun.startup",)
    start_engine = staticmethod(start_engine)

    def __init__(self, config: ModelConfig, metrics: ModelMetrics, room: Room) -> None:
        super().__init__(config, metrics, room)
        self.engine = engine = self.start_engine(config.engine, room)
        self.max_model_len, self.max_num_seqs = engine.info.max_model_len, engine.config.max_num_seqs
        try:
            engine.grammars.index_vocabulary()  # Later it would stop every stream for a second.
            defaults = config.sampling_defaults(engine.generation_config)
            self.prompter = Prompter(engine, config, defaults)
        except BaseException:
            engine.close()
            raise
        self._log(config, {**defaults.recommended, **defaults.stated})
        metrics.follow(engine)

    @classmethod
    def claims(cls, config: EngineConfig) -> bool:
        return True

    @classmethod
    def prepare(cls, config: EngineConfig) -> GrammarCompiler:
        """The tokenizer and its index for grammars, which every load then shares.

        Their libraries hold the interpreter's lock while they build them: for seconds, if the vocabulary is large.
        """
        from forerun.checkpoints.speculators import open_target
        from forerun.runtime.spec import read_spec

        super().prepare(config)
        _, checkpoint = open_target(config)
        spec = read_spec(checkpoint)
        config.context_for(spec.context)  # for its refusal, which the operator then sees at the start
        grammars = GrammarCompiler(checkpoint.load_tokenizer(), spec.vocab_size)
        grammars.index_vocabulary()
        return grammars

    @property
    def failure(self) -> str | None:
        return self.engine.failure

    @property
    def is_learning(self) -> bool:
        learning = self.engine.stats().learning
        return learning is not None and learning.active

    def close(self) -> None:
        self.engine.close()
        self.metrics.follow(None)

    def _log(self, config: ModelConfig, sampling_defaults: dict[str, object]) -> None:
        """Every setting, given or not, and what the engine made of those that it chooses."""
        info, template = self.engine.info, self.prompter.template
        own = {name: value for name, value in vars(config).items() if name != "engine"}
        log_settings("Model", self.engine.config.without_secrets() | own)
        logger.info(
            "The %s back end holds %.2f GB of weights and a cache of %s tokens, which takes up to %s. "
            "The context is %s tokens. Drafters: %s.",
            info.backend,
            (info.weight_bytes + info.draft_weight_bytes) / 1e9,
            f"{info.pages * PAGE_SLOTS:,}",
            f"{info.cache_bytes / 1e9:.2f} GB ({info.cache_bytes:,} bytes)",
            f"{info.max_model_len:,}",
            ", ".join(info.drafters) or "none",
        )
        if sampling_defaults:
            listed = ", ".join(f"{name} {value}" for name, value in sampling_defaults.items())
            logger.info("Sampling defaults: %s.", listed)
        logger.info("Tool calls are read in the format %s.", template.call_format.name)
        if not template.thought_style.known:
            logger.info("The chat template shows no reasoning, so reasoning_effort and thinking will not make any.")
