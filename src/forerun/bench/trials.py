"""Runs a benchmark's trials, and keeps what is finished when a later part fails or is interrupted."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from forerun.bench.lineup import Lineup
from forerun.bench.mode import Mode, Question, Reply
from forerun.bench.report import CONTROL, INTERRUPTED, PLAIN, Result, Timing
from forerun.bench.runs import Run, measure
from forerun.bench.settings import BenchSettings, Trial
from forerun.bench.steps import Step
from forerun.bench.summary import summarize
from forerun.errors import ForerunError, GenerationError

logger = logging.getLogger("forerun.bench")

Progress = Callable[[str, float], None]
"""Hears what is being done, and the share of it that is."""


class Trials:
    """The constructor checks every prompt, warms up, and runs the main trial and then the sweeps."""

    def __init__(self, lineup: Lineup, peers: Mapping[str, Mode], settings: BenchSettings, progress: Progress) -> None:
        self._lineup = lineup
        self._settings = settings
        self._progress = progress
        self._baselines = [name for name in (PLAIN, CONTROL) if name in lineup.modes]
        self._drafters = [name for name in lineup.modes if name not in self._baselines]
        self._peers = {name: _Peer(mode) for name, mode in peers.items()}
        self._modes: dict[str, Mode] = {**lineup.modes, **self._peers}
        self.steps: defaultdict[str, list[Step]] = defaultdict(list)
        """The steps that each of Forerun's own modes ran at the main temperature."""
        self.every_size: list[Step] = []
        """Plain steps of every size. No other mode took turns with them, so they are no baseline for a gain."""
        self.clients: list[Result] = []
        self.temperatures: list[Result] = []
        self.gaps: list[str] = []
        self._interrupted = False

        self._warm_up()
        self.main = self._run("Timing each drafter", settings.main, self._drafters)
        self.best = max(self._drafters, key=lambda name: self.main.overall[name].merit)
        try:
            self._sweep()
        except KeyboardInterrupt:
            self.gaps.append(INTERRUPTED)
        except GenerationError as error:
            self.gaps.append(f"The sweeps stopped early. {error}")

    def _warm_up(self) -> None:
        self._settings.check_prompts([mode.check for mode in self._modes.values()])
        for place, mode in enumerate(self._modes.values()):
            self._progress("Warming up", place / len(self._modes))
            mode.warm_up()
        for name in self._lineup.modes:
            self._lineup.take_steps(name)

    def _sweep(self) -> None:
        self._stop_if_interrupted()
        for trial in self._settings.clients:
            self.clients.append(self._run(f"Timing {trial.clients} clients", trial, [self.best]))
            self._stop_if_interrupted()
        self._progress("Timing steps of every size", 0)
        self.every_size = self._lineup.time_every_size(PLAIN)
        for trial in self._settings.temperatures:
            self.temperatures.append(self._run(f"Timing temperature {trial.params.temperature:g}", trial, [self.best]))
            self._stop_if_interrupted()

    def _stop_if_interrupted(self) -> None:
        """Pass on the Ctrl-C that the last trial held back, now that its result is stored."""
        if self._interrupted:
            raise KeyboardInterrupt

    def _run(self, doing: str, trial: Trial, drafters: list[str]) -> Result:
        """After Ctrl-C, the result is of the batches that every mode has run, if there are any."""
        rows, params, clients, repeats = trial.rows, trial.params, trial.clients, trial.repeats
        peers = {
            name: peer for name, peer in self._peers.items() if not peer.failure and (peer.batches or clients == 1)
        }
        modes = {name: self._modes[name] for name in (*self._baselines, *drafters, *peers)}
        rounds = math.ceil(len(rows) / clients) * repeats
        runs: list[Run] = []

        def note(run: Run) -> None:
            if run.mode in self._lineup.modes:
                steps = self._lineup.take_steps(run.mode)
                if params == self._settings.main.params:
                    self.steps[run.mode] += steps
            runs.append(run)
            self._progress(doing, len(runs) / (rounds * len(modes)))

        self._progress(doing, 0)
        raw = self._settings.raw
        try:
            measure(modes, rows, params, repeats=repeats, batch_size=clients, raw=raw, warm=True, on_run=note)
        except KeyboardInterrupt:
            if not (finished := len(runs) // len(modes)):
                raise
            del runs[finished * len(modes) :]
            self._interrupted = True
            self.gaps.append(f'"{doing}" finished {finished} of its {rounds} rounds.')
        # A part of a trial is other prompts than the whole, so it cannot stand beside the other modes.
        failures = {name: peer.failure for name, peer in peers.items() if peer.failure}
        self.gaps += [f'{name} is left out from "{doing}" on. {cause}' for name, cause in failures.items()]
        runs = [run for run in runs if run.mode not in failures]
        return Result(
            temperature=params.temperature,
            max_tokens=params.max_tokens,
            clients=clients,
            repeats=runs[-1].repeat + 1,
            summaries=summarize(runs, PLAIN),
            requests=[timing for run in runs for timing in Timing.of(run)],
        )


class _Peer(Mode):
    """Once warm, a peer that fails does not end the benchmark: it gives no more replies."""

    def __init__(self, mode: Mode) -> None:
        self._mode = mode
        self.batches = mode.batches
        self.failure: str | None = None

    def check(self, question: Question) -> None:
        self._mode.check(question)

    def warm_up(self) -> None:
        self._mode.warm_up()

    def answer(self, questions: Sequence[Question]) -> list[Reply]:
        try:
            return [] if self.failure else self._mode.answer(questions)
        except ForerunError as error:
            self.failure = str(error)
            logger.warning("The benchmark goes on without one peer. %s", error)
            return []
