"""Chooses drafters from the registry, and builds the policy that asks them. It knows no kind by name."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.config.speculation import HAS_COMPILED_TREES, SpeculationConfig
from forerun.drafters.registry import ALWAYS, AUTO, KINDS
from forerun.drafters.spec import DrafterSpec, NoDrafter, Setup
from forerun.errors import InputError, ModelError
from forerun.runtime.footprint import Footprint
from forerun.runtime.runner import Runner
from forerun.speculation.drafter import Drafter
from forerun.speculation.fixed import FixedShape
from forerun.speculation.guard import guarded
from forerun.speculation.policy import Policy
from forerun.startup.budget import Budget

logger = logging.getLogger(__name__)


class _Found(NamedTuple):
    specs: list[DrafterSpec]
    absences: list[str]
    """Why there is no drafter of the kinds that are better than the first that was found."""
    failures: list[str]
    """Of those that there are, but that cannot be used."""


def choose_drafters(setup: Setup, budget: Budget) -> list[DrafterSpec]:
    """The drafters that the settings ask for and that fit, best first. Logs what was chosen."""
    settings = setup.config.speculation
    if settings.model is None:
        return []
    kinds = AUTO if settings.model == "auto" else [kind for kind in KINDS if kind.keyword == settings.model]
    found = _find(kinds, setup, budget) if kinds else _Found([_named(settings.model, setup, budget)], [], [])
    chosen = found.specs
    if settings.asynchronous and not chosen:
        raise InputError("speculative_async needs a draft model, and there is none. Name one in speculative_model.")
    is_missing = not chosen and settings.model != "auto" and not setup.config.learns
    for kind in ALWAYS:
        if kind not in kinds:
            with suppress(NoDrafter):
                chosen.append(kind.find(setup))
    if kinds and (found.absences or found.failures or chosen[0].source):  # else the user gets just what was named
        # A fixed shape asks only the best. The others stand by in case that one fails to load.
        _announce(found._replace(specs=chosen[:1] if settings.shape else chosen), is_missing)
    return chosen


def footprint_of(specs: Sequence[DrafterSpec]) -> Footprint:
    return sum((spec.footprint for spec in specs), Footprint())


def going_on_without(title: str, error: ModelError, settings: SpeculationConfig) -> str:
    """The warning for a drafter that "auto" picked unasked. One that the settings call for must work, so it raises."""
    if settings.model != "auto" or settings.method or settings.asynchronous:
        raise error
    return f"Going on without the {title}: {error}"


def create_policy(config: EngineConfig, target: Runner, drafters: Sequence[Drafter]) -> Policy | None:
    """The controller over `drafters`, which come best first, or a fixed shape. None for plain decoding."""
    settings = config.speculation
    if not HAS_COMPILED_TREES and (settings.model or config.speculative_model == "auto"):
        outcome = f"Trees have the fixed shape {list(settings.shape)}" if settings.shape else "Decoding plainly"
        logger.warning("%s: Forerun was installed without a C++ compiler, which its controller needs.", outcome)
    if not drafters:
        return None
    safe = [guarded(drafter, target.model.spec.vocab_size) for drafter in reversed(drafters)]
    if settings.shape:  # the best drafter fills it
        return FixedShape(safe[-1], settings.shape)
    from forerun.speculation.controller import Controller  # only now, since it needs the compiled module

    return Controller(safe, target.measure, keep_grown=settings.verification == "rejection")


def _announce(found: _Found, is_missing: bool) -> None:
    """One line. It says what failed, and why there is no better drafter."""
    names = ", ".join(f"{spec} ({spec.storage})" if spec.source else str(spec) for spec in found.specs)
    notes = found.failures + found.absences
    level = logging.WARNING if is_missing or found.failures else logging.INFO
    logger.log(level, "Speculating with %s.%s", names, "".join(f" {note}" for note in notes if note))


def _named(name: str, setup: Setup, budget: Budget) -> DrafterSpec:
    """The drafter in a folder or on the hub."""
    settings = setup.config.speculation
    source = Checkpoint.open(name, settings.revision, hub=setup.checkpoint.source.hub)
    kind = next(kind for kind in KINDS if kind.claims(setup, source))
    _check_settings(kind, source.name, settings)
    return _fitted(kind(setup, source), [], budget)


def _find(kinds: Sequence[type[DrafterSpec]], setup: Setup, budget: Budget) -> _Found:
    """The first of these kinds that can be had, and those that join it."""
    settings = setup.config.speculation
    # A fixed shape is filled by one drafter, and the rejection rule keeps one drafter's draws for a node.
    takes_one = settings.shape or settings.verification == "rejection"
    chosen: list[DrafterSpec] = []
    absences, failures = [], []
    for kind in kinds:
        if settings.model != "auto":
            _check_settings(kind, str(kind.keyword), settings)
        if _foreign_settings(kind, settings) or (chosen and (takes_one or not kind.joins_others)):
            continue
        try:
            chosen.append(_fitted(kind.find(setup), chosen, budget))
        except NoDrafter as reason:
            if not chosen:
                absences.append(str(reason))
        except ModelError as error:
            failures.append(going_on_without(kind.title, error, settings))
    return _Found(chosen, absences, failures)


def _foreign_settings(kind: type[DrafterSpec], settings: SpeculationConfig) -> list[str]:
    return [setting for setting in settings.kind_settings if setting not in kind.own_settings]


def _check_settings(kind: type[DrafterSpec], name: str, settings: SpeculationConfig) -> None:
    for setting in _foreign_settings(kind, settings):
        owner = next(each for each in KINDS if setting in each.own_settings)
        raise InputError(f"{setting} is for a {owner.title}, which {name} is not. Drop one of the two settings.")


def _fitted(spec: DrafterSpec, beside: Sequence[DrafterSpec], budget: Budget) -> DrafterSpec:
    """Refuses a drafter that there is no room for, and else fetches its weights."""
    if shortfall := budget.shortfall(footprint_of([*beside, spec])):
        raise ModelError(
            f"There is no room for {spec}: with it the engine {shortfall}. "
            "Lookup (speculative_model '[ngram]') needs none."
        )
    if spec.source:
        spec.source.fetch_weights()
    return spec
