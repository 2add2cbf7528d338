"""Chooses and loads the drafters that the settings ask for."""

import logging
import shlex
from dataclasses import dataclass, replace

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.config.speculation import SELF
from forerun.drafters.forced import ForcedDrafter
from forerun.drafters.guarded import GuardedDrafter
from forerun.drafters.head.folder import cached_head, is_head
from forerun.drafters.head.model import head_spec
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.model import ModelDrafter
from forerun.drafters.published.target import Target
from forerun.drafters.ranking import Ranking
from forerun.drafters.recent import RecentDrafter
from forerun.drafters.siblings import open_sibling, sibling_of
from forerun.drafters.trimmed import TrimmedOutput, worth_trimming
from forerun.drafters.vocabulary import SharedVocabulary, TextVocabulary, Vocabulary, share_tokens
from forerun.errors import InputError, ModelError
from forerun.ops import Ops
from forerun.ops.types import Storage
from forerun.runtime.runner import Runner
from forerun.runtime.spec import ModelSpec, check_split, read_spec
from forerun.speculation.controller import Controller
from forerun.speculation.drafter import Drafter
from forerun.speculation.fixed import FixedShape
from forerun.speculation.policy import Policy
from forerun.startup.budget import Budget, Footprint
from forerun.startup.check_model import branches_of
from forerun.startup.gpu import check_drafter
from forerun.startup.heads import DraftHead, open_head
from forerun.startup.published import PublishedDraft, built_in_kind, named_kind, open_published
from forerun.startup.sample_text import use_sample_text
from forerun.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_OUTCOMES = 15
_WORTH_COPYING = 0.85  # of the target's size


@dataclass(frozen=True)
class DraftModel:
    """A draft model that is known to be readable and to fit."""

    checkpoint: Checkpoint
    spec: ModelSpec
    dtype: Storage
    storage: Storage
    cache_dtype: Storage

    @property
    def quantization(self) -> Storage | None:
        return None if self.storage == self.dtype else self.storage

    @property
    def footprint(self) -> Footprint:
        """Its sliding layers get as many pages as the others."""
        own = Footprint.of(self.spec, self.cache_dtype, self.storage)
        return replace(own, page=own.page + own.window_page, window_page=0)

    def check(self, ops: Ops) -> None:
        check_drafter(ops, branches_of(self.spec.body, self.spec.head), self.dtype, self.storage, self.spec.formats)


def choose_drafter(
    config: EngineConfig, target: Checkpoint, spec: ModelSpec, budget: Budget, on_gpu: bool
) -> DraftModel | DraftHead | PublishedDraft | None:
    """One that was asked for by name must work. "auto" goes on without one that does not. Logs what was chosen."""
    settings = config.speculation
    if settings.model in (None, "[ngram]"):
        return None
    if settings.exit_layer:
        head_spec(spec, settings.exit_layer)  # refuses one that this model cannot have
    if settings.model not in ("auto", SELF):
        source = Checkpoint.open(settings.model, settings.revision, hub=target.source.hub)
        if settings.exit_layer is not None and not is_head(source.config):
            raise InputError(f"exit_layer is for a head, which {source.name} is not. Drop one of the two settings.")
        if kind := named_kind(source, Target(target, spec), settings.method):
            return open_published(kind, source, config, Target(target, spec), budget)
        if is_head(source.config):
            return open_head(source, config, target, spec, budget)
        return _open_model(source, config, budget)
    also = " and lookup" if settings.lookup and not settings.shape else ""
    without = "Speculating with lookup alone" if settings.lookup else "Decoding plainly"
    if _falls_back_on_recent(config, on_gpu):
        without = "Speculating with lookup and recent tokens"
    if settings.model == "auto" and (built_in := _open_built_in(config, Target(target, spec), budget)):
        logger.info("Speculating with the model's own %s (%s)%s.", built_in.design.kind.title, built_in.storage, also)
        return built_in
    cause = "no small sibling of this model is known."
    if settings.model == "auto" and (sibling := sibling_of(spec)):
        try:
            draft = _open_model(open_sibling(sibling, settings.revision, target), config, budget)
        except ModelError as error:
            cause = str(error)
        else:
            logger.info("Speculating with %s (%s)%s.", sibling, draft.storage, also)
            return draft
    # A head with an early exit takes a GPU's graphs from the target, which may cost more than it gains.
    if settings.model == "auto" and (on_gpu or settings.needs_draft_model):
        logger.info("%s: %s", without, cause)
        return None
    if folder := cached_head(target):
        try:
            head = open_head(Checkpoint.open(folder), config, target, spec, budget)
        except ModelError as error:
            if settings.model == SELF:
                raise
            logger.warning("%s: %s", without, error)
            return None
        logger.info("Speculating with the head in %s%s.", folder, also)
        return head
    if config.learns:
        logger.info("%s until a head has been learnt.", without)
    elif settings.model == SELF:
        logger.warning("%s: this model has no head. %s%s", without, _how_to_train(config), _how_to_copy(config, spec))
    else:
        logger.info("%s: %s %s", without, cause, _how_to_train(config))
    return None


def choose_head_beside(
    sibling: DraftModel, config: EngineConfig, target: Checkpoint, spec: ModelSpec, budget: Budget, on_gpu: bool
) -> DraftHead | None:
    """The cached head, which "auto" adds to a sibling if both fit. The controller asks each where it pays."""
    settings = config.speculation
    # A fixed shape is filled by one drafter, and the rejection rule keeps one drafter's draws for a node.
    takes_one = settings.shape or settings.verification == "rejection" or settings.needs_draft_model
    if settings.model != "auto" or takes_one or on_gpu or not (folder := cached_head(target)):
        return None
    try:
        head = open_head(Checkpoint.open(folder), config, target, spec, budget)
    except ModelError as error:
        logger.warning("Going on without the head: %s", error)
        return None
    if shortfall := budget.shortfall(sibling.footprint + head.footprint):
        logger.info("Going on without the head in %s: with it the engine %s.", folder, shortfall)
        return None
    logger.info("The head in %s guesses too.", folder)
    return head


def _open_built_in(config: EngineConfig, target: Target, budget: Budget) -> PublishedDraft | None:
    """If a method asks for it, it must work."""
    settings = config.speculation
    if settings.method not in (None, "mtp"):
        raise InputError(f"The method {settings.method!r} needs a drafter. Name its hub id or folder as the model.")
    if settings.revision and settings.method:
        raise InputError("revision is set, but the model's own multi-token module has the model's. Drop it.")
    if (settings.needs_draft_model or settings.revision) and not settings.method:  # these are about a sibling
        return None
    kind = built_in_kind(target, settings.method)
    try:
        return open_published(kind, target.checkpoint, config, target, budget) if kind else None
    except ModelError as error:
        if settings.method:
            raise
        logger.warning("Going on without the model's own drafter: %s", error)
        return None


def _how_to_train(config: EngineConfig) -> str:
    revision = ["--revision", config.revision] if config.revision else []
    early = [] if (layers := config.speculation.exit_layer) is None else ["--exit-layer", str(layers)]
    return (
        f"To train a head, run `{shlex.join(['forerun', 'train', config.model, *revision, *early])}`, or add --learn."
    )


def _how_to_copy(config: EngineConfig, spec: ModelSpec) -> str:
    """The way to draft with neither a sibling nor training. A target that has four bits already has none."""
    if spec.weight_bytes("int4") > _WORTH_COPYING * spec.weight_bytes(config.quantization or spec.dtype):
        return ""
    return (
        f" Or, for {spec.weight_bytes('int4') / 1e9:.2f} GB and a second cache, let an int4 copy of the model draft: "
        "name it as its own speculative_model, with speculative_model_quantization 'int4'."
    )


def _open_model(checkpoint: Checkpoint, config: EngineConfig, budget: Budget) -> DraftModel:
    settings, name = config.speculation, checkpoint.name
    spec = read_spec(checkpoint).on_backend(budget.backend)
    check_split(name, spec, settings.draft_tensor_parallel_size, "speculative_draft_tensor_parallel_size")
    dtype = config.dtype_for(spec.dtype)
    # Five bits guess as well as eight, within a percentage point. Four miss five more tokens in a hundred.
    auto: Storage = "int5" if budget.backend == "cpu" else "int8"
    storages: dict[str, Storage] = {"auto": auto, "none": dtype, "int8": "int8", "int4": "int4"}
    draft = DraftModel(checkpoint, spec, dtype, storages[settings.quantization], config.cache_dtype_for(dtype))
    if shortfall := budget.shortfall(draft.footprint):
        raise ModelError(
            f"There is no room for the draft model {name}: with it the engine {shortfall}. "
            "Lookup (speculative_model '[ngram]') needs none."
        )
    checkpoint.fetch_weights()
    return draft


def load_model_drafter(
    draft: DraftModel,
    config: EngineConfig,
    runner: Runner,
    tokenizer: Tokenizer,
    vocab_size: int,
    max_model_len: int,
) -> ModelDrafter:
    """`runner` is the draft model's; `tokenizer` and `vocab_size` are the target's."""
    settings, ops = config.speculation, runner.model.ops
    sizes = vocab_size, draft.spec.vocab_size
    draft_tokenizer = draft.checkpoint.load_tokenizer()
    use_sample_text(runner, draft_tokenizer)
    vocabulary: Vocabulary = SharedVocabulary(*sizes)
    if not share_tokens(tokenizer, draft_tokenizer):
        vocabulary = TextVocabulary(tokenizer, sizes[0], draft_tokenizer, sizes[1])
    trims = settings.draft_tensor_parallel_size == 1 and worth_trimming(runner.model)
    return ModelDrafter(
        runner,
        vocabulary,
        Ranking(ops, _width(config), rejection=settings.verification == "rejection"),
        settings.max_model_len or max_model_len,
        config.enable_prefix_caching,
        TrimmedOutput(runner.model, learns=config.enable_prefix_caching) if trims else None,
    )


def load_published_drafter(draft: PublishedDraft, config: EngineConfig, target: Runner, max_model_len: int) -> Drafter:
    return draft.load(config, target, _width(config), max_model_len)


def load_head_drafter(draft: DraftHead, config: EngineConfig, target: Runner, max_model_len: int) -> Drafter:
    return draft.load(config, target, _width(config), max_model_len)


def create_policy(
    config: EngineConfig, target: Runner, model: Drafter | None, beside: Drafter | None = None
) -> Policy | None:
    """The controller over all the drafters, or a fixed shape over the best of them. None for plain decoding.

    `beside` is a head that guesses too, and is less well informed than `model`.
    """
    settings = config.speculation
    if settings.model is None:
        return None
    drafters: list[Drafter] = []
    if settings.lookup:
        drafters.append(LookupDrafter(settings.prompt_lookup_min, settings.prompt_lookup_max, _width(config)))
    vocab_size, ops = target.model.spec.vocab_size, target.model.ops
    if model or beside:
        drafters += filter(None, (beside, model))
    elif _falls_back_on_recent(config, ops.device.type == "cuda"):
        drafters.append(RecentDrafter(ops, vocab_size, _width(config)))
    if settings.shape:
        return FixedShape(GuardedDrafter(drafters[-1], vocab_size), settings.shape) if drafters else None
    guarded = [GuardedDrafter(drafter, vocab_size) for drafter in [ForcedDrafter(), *drafters]]
    return Controller(guarded, target.measure, keep_grown=settings.verification == "rejection")


def _falls_back_on_recent(config: EngineConfig, on_gpu: bool) -> bool:
    """Requests share its table, as they do the prefix cache. On a GPU, filling it would wait for the device."""
    settings = config.speculation
    is_default = settings.model == "auto" and settings.lookup and not settings.shape
    return is_default and config.enable_prefix_caching and not on_gpu


def _width(config: EngineConfig) -> int:
    settings = config.speculation
    width = max(settings.shape or [settings.max_children])
    # An asynchronous drafter's other candidates are the outcomes that it prepares for.
    return width + _OUTCOMES if settings.asynchronous and settings.shape else width
