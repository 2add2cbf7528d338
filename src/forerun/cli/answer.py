"""Streams one answer to standard output, and tells how fast it came."""

from collections import Counter

from rich import box
from rich.table import Table

from forerun.bench.mode import Reply
from forerun.bench.summary import decoding_speed, tokens_per_pass
from forerun.chat.turn import Turn
from forerun.cli.printer import Printer
from forerun.cli.terminal import console, notice
from forerun.errors import GenerationError
from forerun.llm import LLM
from forerun.outputs import RequestOutput, Update


class Answer:
    """One turn. If `write` is interrupted, `output` holds what had come by then."""

    def __init__(self, llm: LLM, turn: Turn, *, trace: bool = False) -> None:
        self._llm, self._turn, self._params, self._trace = llm, turn, turn.params, trace
        self.output = RequestOutput.start(turn.prompt.tokens(), turn.params.n)
        self.updates: list[Update] = []

    def write(self, color: bool | None, *, quiet: bool = False) -> None:
        """Run the request, streaming its first sample. Any others follow once all have finished."""
        printer = Printer(color)
        readers = [self._turn.new_reader() for _ in self.output.outputs]
        parts = []
        try:
            # Leaving the loop drops the stream, which aborts the request.
            for update in self._llm.stream_turn(self._turn, trace=self._trace):
                self.output.add(update)
                self.updates.append(update)
                parts.append(readers[update.index].fold(update, self.output.outputs[update.index]))
                if update.index == 0 and not quiet:
                    printer.write(update, parts[-1])
        finally:
            printer.end_line()
        if self.output.error is not None:
            raise GenerationError(self.output.error)
        for index in range(1, 0 if quiet else self._params.n):
            print(f"\n--- Sample {index + 1} ---")
            printer = Printer(color)
            for update, its_parts in zip(self.updates, parts, strict=True):
                if update.index == index:
                    printer.write(update, its_parts)
            printer.end_line()

    @property
    def speed(self) -> float | None:
        return decoding_speed([Reply.of(self.output)])

    def figures(self) -> list[str]:
        """Length, speed and acceptance, in a few words each."""
        stats = self.output.speculation
        tokens = sum(len(sample.token_ids) for sample in self.output.outputs)
        figures = [f"{tokens} token{'s' * (tokens != 1)}"]
        if self.speed is not None:
            figures.append(f"{self.speed:.1f} tokens/s")
        if (first := self.output.metrics.first_token_time) is not None:
            figures.append(f"first token in {first - self.output.metrics.arrival_time:.2f} s")
        if stats.drafted:
            figures.append(f"{stats.accepted} of {stats.drafted} guesses accepted ({stats.acceptance_rate:.0%})")
            figures.append(f"{tokens_per_pass(Reply.of(self.output)) or 1:.2f} tokens per pass")
        else:
            figures.append("no guesses")
        return figures

    def report(self, detailed: bool) -> None:
        """Tell how it went, on standard error."""
        notice(", ".join(self.figures()), style="dim")
        for sample in self.output.outputs:
            if sample.finish_reason == "length":
                limit = "--max-tokens" if len(sample.token_ids) == self._params.max_tokens else "the end of the context"
                notice(f"The answer was cut short by {limit}.", style="dim")
                break
        if detailed:
            stats = self.output.speculation
            _show_acceptance("Depth", stats.drafted_by_depth, stats.accepted_by_depth)
            _show_acceptance("Drafter", stats.drafted_by_drafter, stats.accepted_by_drafter)
            notice(f"\n{stats.speculative_passes} of {stats.passes} passes checked guesses.")
            for reason, passes in stats.backoffs.most_common():
                notice(f"{passes} made none: {reason}")


def _show_acceptance(heading: str, drafted: Counter, accepted: Counter) -> None:
    if not drafted:
        return
    table = Table(heading, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in ("Guesses", "Accepted", "Share"):
        table.add_column(column, justify="right")
    for key, count in sorted(drafted.items()):
        table.add_row(str(key), str(count), str(accepted[key]), f"{accepted[key] / count:.0%}")
    console().print("", table)
