"""Is the planner right? Loads a real server with random arrivals, and simulates the same ones from a benchmark.

    python benchmarks/planner.py bench.json --input PROMPTS --rates 0.15 1

The server has the benchmark's model and default settings. The simulation is told each answer's length, and no timing.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from served import COMPLETE, Served, events, serving

from forerun.bench import read_workload
from forerun.bench.planning.simulation import Arrival, Lengths, simulate
from forerun.bench.report import read_report
from forerun.bench.summary import Latency
from forerun.chat.template import ChatTemplate
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.text.tokenizer import Tokenizer


def load_test(server: Served, arrivals: list[Arrival], speculate: bool) -> tuple[list[Arrival], float, Latency]:
    """The arrivals with their answers' real lengths, the throughput, and the waits for first tokens."""
    began = time.perf_counter() - arrivals[0].time

    def ask(arrival: Arrival) -> tuple[Arrival, float, float]:
        body = {"prompt": arrival.prompt, "max_tokens": arrival.answer_tokens, "temperature": 0, "speculate": speculate}
        time.sleep(max(began + arrival.time - time.perf_counter(), 0))
        with server.send(COMPLETE, body | {"stream": True, "stream_options": {"include_usage": True}}) as connection:
            chunks = [(time.perf_counter() - began, chunk) for chunk in events(connection.getresponse())]
        (first, _), (last, usage) = chunks[0], chunks[-1]
        return arrival._replace(answer_tokens=usage["usage"]["completion_tokens"]), first - arrival.time, last

    with ThreadPoolExecutor(len(arrivals)) as clients:
        answered, waits, ends = zip(*clients.map(ask, arrivals), strict=True)
    throughput = sum(each.answer_tokens for each in answered) / (max(ends) - arrivals[0].time)
    return list(answered), throughput, Latency.of(waits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", type=Path)
    parser.add_argument("--input", type=Path, help="prompts, of which the last are used")
    parser.add_argument("--rates", type=float, nargs="+", default=[0.15, 1], help="requests a second")
    parser.add_argument("--requests", type=int, default=15)
    parser.add_argument("--max-tokens", type=int, default=64)
    arguments = parser.parse_args()

    report = read_report(arguments.benchmark)
    template = ChatTemplate(Tokenizer(Checkpoint.open(report.model).folder))
    rows = read_workload(arguments.input)[-arguments.requests :]
    prompts = [template.encode(row.conversation()) for row in rows]
    print("rate  speculation  figure                 real  predicted  ratio")
    for rate in arguments.rates:
        times = [arrival.time for arrival in Lengths(1, 1).arrivals(rate, len(prompts))]
        arrivals = [Arrival(*pair, arguments.max_tokens) for pair in zip(times, prompts, strict=True)]
        for speculate in (False, True):
            with serving(report.model, ["--generation-config", "vllm"]) as server:  # anew, for a cold prefix cache
                load_test(server, [Arrival(0, [0] * 16, 8)], speculate)
                answered, throughput, first_token = load_test(server, arrivals, speculate)
            predicted = simulate(report.replica, speculate, answered)
            for figure, real, guess in (
                ("tokens a second", throughput, predicted.throughput),
                ("first token, median", first_token.median, predicted.first_token.median),
                ("first token, p99", first_token.p99, predicted.first_token.p99),
            ):
                mode = "on" if speculate else "off"
                print(f"{rate:<6g}{mode:13}{figure:20}{real:7.2f}{guess:11.2f}{guess / real:7.2f}", flush=True)


if __name__ == "__main__":
    main()
