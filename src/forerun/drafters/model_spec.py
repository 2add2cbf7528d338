"""Finds, sizes and loads a draft model."""

from dataclasses import replace
from typing import Self

from forerun.checkpoints.cache.weights import weights_key
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config.speculation import DRAFT_MODEL_SETTINGS
from forerun.drafters.cross_vocabulary import CrossVocabularyDrafter
from forerun.drafters.model import ModelDrafter
from forerun.drafters.siblings import general_drafter_for, open_unasked, sibling_of
from forerun.drafters.spec import DrafterSpec, Host, LoadModel, NoDrafter, Setup, storage_for
from forerun.drafters.top_k import TopK
from forerun.drafters.trimmed import TrimmedOutput, worth_trimming
from forerun.drafters.turn_markers import TurnMarkers
from forerun.drafters.vocabulary import Vocabulary, VocabularyPair, share_tokens
from forerun.errors import ModelError
from forerun.paging.layout import CacheSizes, pages_for
from forerun.runtime.disk_cache import DiskCache
from forerun.runtime.footprint import Footprint
from forerun.runtime.sample_text import use_sample_text
from forerun.runtime.spec import check_split, read_spec
from forerun.step import MAX_GUESSES
from forerun.text.tokenizer import Tokenizer


class DraftModelSpec(DrafterSpec):
    title = "draft model"
    own_settings = DRAFT_MODEL_SETTINGS
    source: Checkpoint

    def __init__(self, setup: Setup, source: Checkpoint) -> None:
        config = setup.config
        self.model = model = read_spec(source).on_backend(setup.ops.packed_bytes)
        super().__init__(setup, source, config.dtype_for(model.dtype))
        self.storage = storage_for(config, self.dtype, auto=setup.ops.draft_model_storage)
        self._ranks = config.speculation.draft_tensor_parallel_size
        check_split(source.name, model, self._ranks, "speculative_draft_tensor_parallel_size")
        self._target_vocab_size = setup.target.vocab_size
        self.programs, self.formats = (model.body, model.head), model.formats
        # It takes the pages of a whole text at once, so its sliding layers get as many pages as the others.
        own = Footprint.of(model, config.cache_dtype_for(self.dtype), self.storage)
        self.footprint = replace(own, page=own.page + own.window_page, window_page=0)

    @classmethod
    def claims(cls, setup: Setup, source: Checkpoint) -> bool:
        return True

    @classmethod
    def find(cls, setup: Setup) -> Self:
        if not (sibling := sibling_of(setup.target)):
            raise NoDrafter("No small sibling of this model is known.")
        return cls._unasked(sibling, setup)

    @classmethod
    def _unasked(cls, name: str, setup: Setup) -> Self:
        try:
            return cls(setup, open_unasked(name, setup.config.speculation.revision, setup.checkpoint))
        except ModelError as error:  # as when the hub is out of reach
            raise NoDrafter(error) from error

    def load(self, host: Host) -> ModelDrafter:
        return self.load_alone(host.tokenizer, host.sizes, host.load_model, host.disk)

    def load_alone(
        self, target_tokenizer: Tokenizer, sizes: CacheSizes, load_model: LoadModel, disk: DiskCache | None = None
    ) -> ModelDrafter:
        """It needs none of the target's weights, so another process can load it."""
        quantization = None if self.storage == self.dtype else self.storage
        runner = load_model(self.source, self.dtype, quantization, self.cache_sizes(sizes))
        tokenizer, ours, theirs = self.source.load_tokenizer(), self.model.vocab_size, self._target_vocab_size
        use_sample_text(runner, tokenizer)
        sharing = self.config.enable_prefix_caching
        trimmed = TrimmedOutput(runner.model, sharing) if self._ranks == 1 and worth_trimming(runner.model) else None
        top_k = TopK(runner.model.ops, self.width, self.rejection)
        disk = disk and disk.beside(runner, (weights_key(self.source), self.dtype, self.storage))
        if share_tokens(target_tokenizer, tokenizer):
            return ModelDrafter(runner, theirs, top_k, self.max_length, sharing, trimmed, disk)
        pair = VocabularyPair(Vocabulary(target_tokenizer, theirs), Vocabulary(tokenizer, ours))
        markers = TurnMarkers(target_tokenizer, tokenizer)
        return CrossVocabularyDrafter(runner, pair, markers, top_k, self.max_length, sharing, trimmed, disk)

    def cache_sizes(self, budgeted: CacheSizes) -> CacheSizes:
        """The target's pages and those of one more tree."""
        pages, window = budgeted.pages + pages_for(MAX_GUESSES), self.model.window
        states = (budgeted.states, budgeted.saved_states) if self.model.state_bytes else (0, 0)
        return CacheSizes(pages, window, pages if window else 0, *states)


class GeneralDrafterSpec(DraftModelSpec):
    """The one small model that drafts, through the text, for every target that has nothing better."""

    title = "general drafter"

    @classmethod
    def find(cls, setup: Setup) -> Self:
        if not (name := general_drafter_for(setup.target, setup.config, setup.ops.platform)):
            raise NoDrafter
        return cls._unasked(name, setup)
