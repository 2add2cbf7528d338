"""A benchmark in words: what was run, and what to do about the result."""

import shlex

from forerun.bench.report import CONTROL, PLAIN, Entrant, Report
from forerun.bench.summary import Summary

_LEAST_NOISE = 1.05  # a smaller ratio is never taken for a difference
_GAIN_IS_GONE = 1.1
_BOUND_BY_MEMORY = 0.6


def setting(report: Report) -> list[tuple[str, str]]:
    device = f"; {report.card}" if report.card else ""
    return [
        ("Model", f"{report.model}, on the {report.replica.backend} back end"),
        ("Machine", f"{report.machine}{device}; memory is read at {report.bandwidth / 1e9:.0f} GB/s"),
        ("Workload", str(report.main)),
        ("Modes", "; ".join(f"{mode.name} ({mode.description})" for mode in report.modes)),
        *(("Incomplete", gap) for gap in report.gaps),
    ]


def _noise(report: Report) -> float:
    """The largest ratio of speeds that may be chance. The control shows how far plain decoding is from itself."""
    control = report.main.overall.get(CONTROL)
    ratios = filter(None, _speed_ups(control)) if control else ()
    return max([_LEAST_NOISE, *(max(ratio, 1 / ratio) for ratio in ratios)])


def _speed_ups(summary: Summary) -> list[float | None]:
    return [summary.speed_up, *summary.speed_up_by_repeat]


def _leaders(report: Report) -> list[Entrant]:
    """The fastest of Forerun's modes, then those that it did not beat by more than the noise in every repeat."""
    overall, noise = report.main.overall, _noise(report)
    modes = [mode for mode in report.modes if not mode.peer and mode.name != CONTROL]
    fastest, *others = sorted(modes, key=lambda mode: overall[mode.name].merit, reverse=True)

    def is_beaten(mode: Entrant) -> bool:
        pairs = zip(_speed_ups(overall[fastest.name]), _speed_ups(overall[mode.name]), strict=True)
        return all(ahead > noise * behind for ahead, behind in pairs if ahead and behind)

    return [fastest, *(mode for mode in others if not is_beaten(mode))]


def _verdict(report: Report) -> list[str]:
    leaders, overall = _leaders(report), report.main.overall

    def command(mode: Entrant) -> str:
        return shlex.join(["forerun", "serve", report.model, *mode.flags])

    def speed(mode: Entrant) -> str:
        return f"decodes {overall[mode.name].speed_up or 0:.2f} times as fast as plain"

    if len(leaders) == 1:
        if (choice := leaders[0]).name == PLAIN:
            return [f"Plain decoding was faster than every drafter on these prompts: {command(choice)}"]
        return [f"Use {choice.name}, which {speed(choice)}: {command(choice)}"]
    *names, last = (mode.name for mode in leaders)
    sentences = [
        f"{', '.join(names)} and {last} cannot be told apart: none led by more than the noise, "
        f"{_noise(report) - 1:.0%}, in every repeat. More prompts (--per-task) or a quieter machine may separate them."
    ]
    for mode in leaders:
        facts = "does not guess" if mode.name == PLAIN else speed(mode)
        memory = f" and takes {mode.peak_memory_bytes / 1e9:.2f} GB" if mode.peak_memory_bytes else ""
        sentences.append(f"{mode.name} {facts}{memory}: {command(mode)}")
    return sentences


def advice(report: Report) -> list[str]:
    plain = report.main.overall[PLAIN]
    if plain.tokens_per_second is None:
        return ["Every answer had one token, so there was nothing to guess. Raise --max-tokens or use other prompts."]
    sentences = _verdict(report)

    if not any(word in mode.description for mode in report.modes if not mode.peer for word in ("model", "head")):
        train = shlex.join(["forerun", "train", report.model])
        sentences.append(f"Only lookup guessed. A trained head also guesses text that is not in the prompt: {train}")
    gained = (report.main.overall[report.best].throughput_ratio or 0) >= _GAIN_IS_GONE
    larger = [result for result in report.clients if gained and result.clients > report.main.clients]
    for result in sorted(larger, key=lambda result: result.clients):
        if (gain := result.overall[report.best].throughput_ratio or 0) < _GAIN_IS_GONE:
            sentences.append(
                f"At {result.clients} clients speculation gives {gain:.2f} times the throughput: prompts and the batch "
                "fill the machine's arithmetic. Leave it on; it backs off by itself."
            )
            break
    if not report.engine.get("quantization") and (report.bandwidth_share(plain) or 0) > _BOUND_BY_MEMORY:
        sentences.append("Plain decoding waits for memory. If the text may change a little, try --quantization int8.")
    return sentences
