"""A whole benchmark: each drafter on each task, the sweeps, and the costs that a plan needs."""

import dataclasses
import logging
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial

from forerun.bench.costs import fit_costs, fit_gains
from forerun.bench.lineup import Lineup
from forerun.bench.local import fitting_prompt
from forerun.bench.machine import Machine, measure_bandwidth
from forerun.bench.memory import peak_memory
from forerun.bench.mode import Mode
from forerun.bench.peers.library import transformers_modes
from forerun.bench.peers.server import ServerMode
from forerun.bench.report import CONTROL, INTERRUPTED, PLAIN, Entrant, Replica, Report
from forerun.bench.runs import checked_questions
from forerun.bench.settings import BenchSettings, engine_flags, with_drafter
from forerun.bench.trials import Progress, Trials
from forerun.chat.template import ChatTemplate
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.speculators import open_target
from forerun.config import EngineConfig
from forerun.config.speculation import LOOKUP, SELF
from forerun.drafters.head.folder import cached_head
from forerun.drafters.published import LAYOUTS
from forerun.drafters.published.target import Target
from forerun.drafters.siblings import general_drafter_for, sibling_of
from forerun.engine import Engine
from forerun.errors import InputError
from forerun.ops import create_ops
from forerun.runtime.spec import ModelSpec, read_spec
from forerun.text.tokenizer import read_chat_template

logger = logging.getLogger("forerun.bench")

_NAMES = {"auto": "auto", LOOKUP: "lookup", SELF: "self"}


def run_benchmark(
    config: EngineConfig, settings: BenchSettings, servers: Mapping[str, ServerMode], progress: Progress
) -> Report:
    if settings.transformers and config.hf_overrides:
        raise InputError("hf_overrides cannot be passed on to the peer transformers. Leave out one of the two.")
    config, checkpoint = open_target(config)
    settings = _checked(settings, config, checkpoint, servers)
    ops = create_ops(config.backend, config.device, config.threads)
    device, memory = ops.device, ops.platform.memory().total
    configs = _configs(config, settings, checkpoint, taken=[PLAIN, CONTROL, *servers])
    # Before this process loads a model, so that memory never has to hold two.
    peaks = _peaks({PLAIN: with_drafter(config, None)} | configs, settings, progress) if settings.memory else {}
    bandwidth = measure_bandwidth(ops)
    baselines = [PLAIN, CONTROL] if settings.control else [PLAIN]

    with Lineup() as lineup:
        engine = _load(lineup, configs, baselines, progress)
        peers: dict[str, Mode] = dict(servers)
        if settings.transformers:
            peers |= transformers_modes(engine, device, _draft_model(engine, checkpoint))
        trials = Trials(lineup, peers, settings, progress)
        entrants = [_entrant(name, lineup, configs, peaks) for name in (*baselines, *configs)]

    try:
        if INTERRUPTED not in trials.gaps:
            bandwidth = max(bandwidth, measure_bandwidth(ops))
    except KeyboardInterrupt:
        trials.gaps.append(INTERRUPTED)
    entrants += [Entrant(name=name, description=_about(mode), peer=True) for name, mode in peers.items()]
    return Report(
        model=config.model,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        machine=Machine.here(),
        device=ops.platform.name,
        bandwidth=bandwidth,
        memory_bytes=memory,
        pass_bytes=engine.info.pass_bytes,
        pass_flops=engine.info.pass_flops,
        engine=config.without_secrets(),
        sampling=dataclasses.asdict(settings.main.params),
        modes=entrants,
        best=trials.best,
        main=trials.main,
        temperatures=trials.temperatures,
        clients=trials.clients,
        replica=_replica(engine, trials, read_spec(checkpoint)),
        gaps=trials.gaps,
    )


def _checked(
    settings: BenchSettings, config: EngineConfig, checkpoint: Checkpoint, servers: Mapping[str, ServerMode]
) -> BenchSettings:
    """Refuse, before any weights load, a prompt that cannot run. Without a chat template every prompt is raw."""
    tokenizer = checkpoint.load_tokenizer(config.chat_template and read_chat_template(config.chat_template))
    template = ChatTemplate.configured(tokenizer, config)
    fits = partial(fitting_prompt, template, config.max_model_len or read_spec(checkpoint).context)
    settings.check_prompts([fits])
    if not settings.raw and not tokenizer.has_chat_template:
        logger.warning("This model has no chat template, so it continues each prompt as raw text.")
        settings = dataclasses.replace(settings, raw=True)
    settings.check_prompts([server.check for server in servers.values()])
    return settings


def _load(lineup: Lineup, configs: Mapping[str, EngineConfig], baselines: list[str], progress: Progress) -> Engine:
    """Returns the first engine, which also decodes plainly."""
    for place, (name, config) in enumerate(configs.items()):
        progress("Loading", place / len(configs))
        lineup.add(name, config)
    for name in baselines:
        lineup.add_plain(name, like=next(iter(configs)))
    return lineup.modes[PLAIN].llm.engine


def _replica(engine: Engine, trials: Trials, spec: ModelSpec) -> Replica:
    dtype, cache = engine.config.cache_dtype_for(engine.config.dtype_for(spec.dtype)), engine.info.cache
    full, sliding = (spec.attention_cost(dtype, sliding) for sliding in (False, True))
    costs = fit_costs(trials.steps[PLAIN] + trials.every_size, engine.info, full, sliding)
    return Replica(
        backend=engine.info.backend,
        pages=engine.info.pages,
        max_model_len=engine.info.max_model_len,
        max_num_seqs=engine.config.max_num_seqs,
        max_num_batched_tokens=engine.config.max_num_batched_tokens,
        prefix_caching=engine.config.enable_prefix_caching,
        costs=costs,
        gains=fit_gains(trials.steps[trials.best], trials.steps[PLAIN], costs),
        window_pages=cache.window_pages,
        states=cache.states,
        saved_states=cache.saved_states,
    )


def _configs(
    config: EngineConfig, settings: BenchSettings, checkpoint: Checkpoint, taken: list[str]
) -> dict[str, EngineConfig]:
    """The engine's own settings first, then each other drafter's, by name."""
    own, others = config.speculation.model, settings.drafters
    if others is None:
        others = [LOOKUP, *([SELF] if cached_head(checkpoint) else [])] if config.in_process else []
        if own == "auto" and not _has_own_drafter(config, checkpoint):
            others = others[:-1]  # which is what auto takes
    configs: dict[str, EngineConfig] = {}
    for drafter in dict.fromkeys([own, *others]):
        assert drafter is not None
        short = _NAMES.get(drafter) or drafter.rstrip("/").rpartition("/")[2]
        name = f"drafter {drafter}" if short in (*configs, *taken) else short
        configs[name] = config if drafter == own else with_drafter(config, drafter)
    return configs


def _has_own_drafter(config: EngineConfig, checkpoint: Checkpoint) -> bool:
    target = Target(checkpoint, read_spec(checkpoint))
    platform = create_ops(config.backend, config.device, config.threads).platform
    has_model = sibling_of(target.spec) or general_drafter_for(target.spec, config, platform)
    return bool(has_model) or any(kind.is_built_into(target) for kind in LAYOUTS)


def _peaks(configs: Mapping[str, EngineConfig], settings: BenchSettings, progress: Progress) -> dict[str, int]:
    questions = checked_questions(settings.main.rows, settings.main.params, settings.raw)
    longest = max(questions, key=lambda question: len(str(question.messages)))
    peaks = {}
    for place, (name, config) in enumerate(configs.items()):
        progress("Measuring memory", place / len(configs))
        peaks[name] = peak_memory(config, longest)
    return peaks


def _draft_model(engine: Engine, checkpoint: Checkpoint) -> str | None:
    if "model" not in engine.info.drafters:
        return None
    named = engine.config.speculation.model
    return sibling_of(read_spec(checkpoint)) if named == "auto" else named


def _entrant(name: str, lineup: Lineup, configs: Mapping[str, EngineConfig], peaks: Mapping[str, int]) -> Entrant:
    if name not in configs:
        description = "no speculation" if name == PLAIN else "plain again: its distance from 1 is the noise"
        flags = engine_flags(with_drafter(next(iter(configs.values())), None))
    else:
        known = {"model": "a draft model", "head": "a head", "lookup": "lookup"}
        known |= {kind.name: f"the model's {kind.title}" for kind in LAYOUTS}
        drafters = reversed(lineup.modes[name].llm.engine.info.drafters)
        description = " and ".join(known[each] for each in drafters if each in known) or "no drafter"
        flags = engine_flags(configs[name])
    return Entrant(name=name, description=description, flags=flags, peak_memory_bytes=peaks.get(name))


def _about(peer: Mode) -> str:
    return f"a server of {peer.model}" if isinstance(peer, ServerMode) else "generate, unquantized"
