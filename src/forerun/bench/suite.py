"""A whole benchmark: each drafter on each task, the sweeps, and the costs that a plan needs."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial

import torch

from forerun.bench.costs import fit_costs, fit_gains
from forerun.bench.lineup import Lineup
from forerun.bench.local import fitting_prompt
from forerun.bench.machine import Machine, measure_bandwidth
from forerun.bench.memory import peak_memory
from forerun.bench.mode import Mode
from forerun.bench.peers.library import transformers_modes
from forerun.bench.peers.server import ServerMode
from forerun.bench.report import CONTROL, PLAIN, Entrant, Replica, Report, Result, Timing
from forerun.bench.runs import Run, checked_questions, measure
from forerun.bench.settings import BenchSettings, Trial, engine_flags, with_drafter
from forerun.bench.steps import Step
from forerun.bench.summary import summarize
from forerun.config import EngineConfig
from forerun.config.speculation import LOOKUP, SELF
from forerun.drafters.head.folder import cached_head
from forerun.drafters.siblings import sibling_of
from forerun.models.checkpoint import Checkpoint
from forerun.models.families import read_spec
from forerun.ops import create_ops
from forerun.text.tokenizer import Tokenizer, read_chat_template
from forerun.worker.budget import room_of

Progress = Callable[[str, float], None]
"""Hears what is being done, and the share of it that is."""

_NAMES = {"auto": "auto", LOOKUP: "lookup", SELF: "self"}


def run_benchmark(
    config: EngineConfig, settings: BenchSettings, servers: Mapping[str, ServerMode], progress: Progress
) -> Report:
    checkpoint = Checkpoint.open(config.model, config.revision)
    template = config.chat_template and read_chat_template(config.chat_template)
    spec, tokenizer = read_spec(checkpoint), Tokenizer(checkpoint.folder, template)
    fits = partial(fitting_prompt, tokenizer, config.max_model_len or spec.context)
    settings.check_prompts([fits, *(server.check for server in servers.values())])
    ops = create_ops(config.backend, config.device)
    device, memory = ops.device, room_of(ops).total
    configs = _configs(config, settings, checkpoint, device, taken=[PLAIN, CONTROL, *servers])
    # Before this process loads a model, so that memory never has to hold two.
    peaks = _peaks({PLAIN: with_drafter(config, None)} | configs, settings, progress) if settings.memory else {}
    bandwidth = measure_bandwidth(device)

    with Lineup() as lineup:
        for place, (name, each) in enumerate(configs.items()):
            progress("Loading", place / len(configs))
            lineup.add(name, each)
        first = next(iter(configs))
        engine = lineup.modes[first].llm.engine
        baselines = [PLAIN, CONTROL] if settings.control else [PLAIN]
        for name in baselines:
            lineup.add_plain(name, like=first)
        peers: dict[str, Mode] = dict(servers)
        if settings.transformers:
            peers |= transformers_modes(engine, device, _draft_model(engine.config, checkpoint, engine.info.drafters))
        own: dict[str, Mode] = {name: lineup.modes[name] for name in (*baselines, *configs)}
        raw = settings.raw or not engine.tokenizer.has_chat_template
        bench = _Bench(lineup, own | peers, raw, settings, progress)

        main = bench.run("Timing each drafter", settings.main, [*own, *peers])
        best = max(configs, key=lambda name: main.overall[name].throughput or 0)
        swept = [*baselines, best, *peers]
        clients = [bench.run(f"Timing {each.clients} clients", each, swept) for each in settings.clients]
        progress("Timing steps of every size", 0)
        sizes = lineup.time_every_size(PLAIN)
        costs = fit_costs(bench.steps[PLAIN] + sizes, engine.info, spec.attention_flops)
        gains = fit_gains(bench.steps[best], bench.steps[PLAIN], costs)
        temperatures = [
            bench.run(f"Timing temperature {each.params.temperature:g}", each, swept) for each in settings.temperatures
        ]
        entrants = [_entrant(name, lineup, configs, peaks) for name in own]

    entrants += [Entrant(name=name, description=_about(mode), peer=True) for name, mode in peers.items()]
    return Report(
        model=config.model,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        machine=Machine.here(),
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        bandwidth=max(bandwidth, measure_bandwidth(device)),
        memory_bytes=memory,
        pass_bytes=engine.info.pass_bytes,
        pass_flops=engine.info.pass_flops,
        engine=dataclasses.asdict(config),
        sampling=dataclasses.asdict(settings.main.params),
        modes=entrants,
        best=best,
        main=main,
        temperatures=temperatures,
        clients=clients,
        replica=Replica(
            backend=engine.info.backend,
            pages=engine.info.pages,
            max_model_len=engine.info.max_model_len,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=config.max_num_batched_tokens,
            prefix_caching=config.enable_prefix_caching,
            costs=costs,
            gains=gains,
        ),
    )


class _Bench:
    """Runs trials, and keeps the steps of Forerun's own modes. Every prompt is checked before any is timed."""

    def __init__(
        self, lineup: Lineup, modes: Mapping[str, Mode], raw: bool, settings: BenchSettings, progress: Progress
    ) -> None:
        self.steps: defaultdict[str, list[Step]] = defaultdict(list)
        self._lineup = lineup
        self._modes = modes
        self._raw = raw
        self._progress = progress
        settings.check_prompts([mode.check for mode in modes.values()])
        for place, mode in enumerate(modes.values()):
            progress("Warming up", place / len(modes))
            mode.warm_up()
        for name in lineup.modes:
            lineup.take_steps(name)

    def run(self, doing: str, trial: Trial, names: list[str]) -> Result:
        modes = {name: self._modes[name] for name in names if trial.clients == 1 or self._modes[name].batches}
        total, done = math.ceil(len(trial.rows) / trial.clients) * trial.repeats * len(modes), itertools.count(1)

        def note(run: Run) -> None:
            if run.mode in self._lineup.modes:
                self.steps[run.mode] += self._lineup.take_steps(run.mode)
            self._progress(doing, next(done) / total)

        self._progress(doing, 0)
        rows, params, clients, repeats = trial.rows, trial.params, trial.clients, trial.repeats
        runs = measure(modes, rows, params, repeats=repeats, batch_size=clients, raw=self._raw, warm=True, on_run=note)
        return Result(
            temperature=params.temperature,
            max_tokens=params.max_tokens,
            clients=clients,
            repeats=repeats,
            summaries=summarize(runs, PLAIN),
            requests=[timing for run in runs for timing in Timing.of(run)],
        )


def _configs(
    config: EngineConfig, settings: BenchSettings, checkpoint: Checkpoint, device: torch.device, taken: list[str]
) -> dict[str, EngineConfig]:
    """The engine's own settings first, then each other drafter's, by name."""
    own, others = config.speculation.model, settings.drafters
    if others is None:
        others = [LOOKUP, *([SELF] if cached_head(checkpoint) else [])] if config.in_process else []
        if own == "auto" and not sibling_of(read_spec(checkpoint)) and (device.type == "cpu" or SELF not in others):
            others = others[:-1]  # which is what auto takes
    configs: dict[str, EngineConfig] = {}
    for drafter in dict.fromkeys([own, *others]):
        assert drafter is not None
        short = _NAMES.get(drafter) or drafter.rstrip("/").rpartition("/")[2]
        name = f"drafter {drafter}" if short in (*configs, *taken) else short
        configs[name] = config if drafter == own else with_drafter(config, drafter)
    return configs


def _peaks(configs: Mapping[str, EngineConfig], settings: BenchSettings, progress: Progress) -> dict[str, int]:
    questions = checked_questions(settings.main.rows, settings.main.params, settings.raw)
    longest = max(questions, key=lambda question: len(str(question.messages)))
    peaks = {}
    for place, (name, config) in enumerate(configs.items()):
        progress("Measuring memory", place / len(configs))
        peaks[name] = peak_memory(config, longest)
    return peaks


def _draft_model(config: EngineConfig, checkpoint: Checkpoint, drafters: tuple[str, ...]) -> str | None:
    if "model" not in drafters:
        return None
    return sibling_of(read_spec(checkpoint)) if config.speculation.model == "auto" else config.speculation.model


def _entrant(name: str, lineup: Lineup, configs: Mapping[str, EngineConfig], peaks: Mapping[str, int]) -> Entrant:
    if name not in configs:
        description = "no speculation" if name == PLAIN else "plain again: its distance from 1 is the noise"
        flags = engine_flags(with_drafter(next(iter(configs.values())), None))
    else:
        known = {"model": "a draft model", "head": "a head", "lookup": "lookup"}
        drafters = reversed(lineup.modes[name].llm.engine.info.drafters)
        description = " and ".join(known[each] for each in drafters if each in known) or "no drafter"
        flags = engine_flags(configs[name])
    return Entrant(name=name, description=description, flags=flags, peak_memory_bytes=peaks.get(name))


def _about(peer: Mode) -> str:
    return f"a server of {peer.model}" if isinstance(peer, ServerMode) else "generate, unquantized"
