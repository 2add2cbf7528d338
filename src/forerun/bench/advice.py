"""A benchmark in words: what was run, and what to do about the result."""

import shlex

from forerun.bench.report import CONTROL, PLAIN, Entrant, Report

_NOISE = 1.05  # a smaller ratio is not taken for a difference
_GAIN_IS_GONE = 1.1
_BOUND_BY_MEMORY = 0.6


def setting(report: Report) -> list[tuple[str, str]]:
    device = "" if report.device == "cpu" else f"; {report.device}"
    return [
        ("Model", f"{report.model}, on the {report.replica.backend} back end"),
        ("Machine", f"{report.machine}{device}; memory is read at {report.bandwidth / 1e9:.0f} GB/s"),
        ("Workload", str(report.main)),
        ("Modes", "; ".join(f"{mode.name} ({mode.description})" for mode in report.modes)),
        *(("Incomplete", gap) for gap in report.gaps),
    ]


def recommended(report: Report) -> Entrant:
    """The fastest of Forerun's modes, or one that is as good as it in less memory."""
    overall = report.main.overall
    modes = [mode for mode in report.modes if not mode.peer and mode.name != CONTROL]
    speeds = {mode.name: overall[mode.name].merit for mode in modes}
    fastest = max(modes, key=lambda mode: speeds[mode.name])
    close = [mode for mode in modes if speeds[mode.name] * _NOISE >= speeds[fastest.name]]
    lean = min(close, key=lambda mode: mode.peak_memory_bytes or 0)
    return lean if (lean.peak_memory_bytes or 0) * 1.02 < (fastest.peak_memory_bytes or 0) else fastest


def advice(report: Report) -> list[str]:
    choice, plain = recommended(report), report.main.overall[PLAIN]
    if plain.tokens_per_second is None:
        return ["Every answer had one token, so there was nothing to guess. Raise --max-tokens or use other prompts."]
    speed_up = report.main.overall[choice.name].speed_up
    verdict = f"Use {choice.name}" + (f", which decodes {speed_up:.2f} times as fast as plain" if speed_up else "")
    if choice.name == PLAIN:
        verdict = "No drafter was clearly faster than plain decoding on these prompts"
    sentences = [f"{verdict}: {shlex.join(['forerun', 'serve', report.model, *choice.flags])}"]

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
