"""The command line."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks import pages
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.parts import PARTS
from benchmarks.record import Record
from benchmarks.run import Chosen, measure_missing, resume, say
from benchmarks.settings import BUILD, Settings
from forerun.errors import ForerunError, InputError

_INTERRUPTED = 130
_ABOUT = """Measures the figures that the manual quotes, and writes its tables from them. Each measurement is saved at
once, so the same command resumes an interrupted run."""


def main(words: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(words)
    try:
        if arguments.render:
            _show(arguments.output)
            return 0
        return _run(arguments)
    except (ForerunError, OSError) as error:
        say(str(error))
        return 2
    except KeyboardInterrupt:
        say("Interrupted. Run the command again, without --redo, to resume.")
        return _INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=_ABOUT)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"by default all of: {', '.join(part.name for part in PARTS)}")
    add("--model", action="append", metavar="WORD", help="only measurements whose name has it, such as 135M or int4")
    add("--redo", action="store_true", help="measure again what is already saved")
    add("--llama-cpp", type=Path, metavar="DIR", help="llama.cpp's source, with its programs built")
    add("--gguf", type=Path, metavar="DIR", default=BUILD / "gguf", help="keeps the files that llama.cpp writes")
    add("--output", type=Path, metavar="FILE", default=pages.FIGURES, help="another file leaves the manual as it is")
    add("--input", type=Path, metavar="PROMPTS", default=Settings.prompts, help="a workload as `forerun bench` reads")
    add("--tokens", type=_count, default=Settings.tokens, help="the most in one answer")
    add("--repeats", type=_count, default=Settings.repeats, help="each takes the next prompt of each task")
    add("--render", action="store_true", help="measure nothing, and only write the tables")
    return parser


def _count(word: str) -> int:
    if not word.isdecimal() or not int(word):
        raise argparse.ArgumentTypeError("must be a whole number above 0")
    return int(word)


def _run(arguments: argparse.Namespace) -> int:
    llama_cpp = arguments.llama_cpp and LlamaCpp.find(arguments.llama_cpp, arguments.gguf)
    settings = Settings(arguments.input, arguments.tokens, arguments.repeats, llama_cpp, BUILD)
    chosen, path = _choose(arguments.parts, arguments.model, settings), arguments.output
    record = resume(path, settings, whole=not (arguments.parts or arguments.model), redo=arguments.redo)
    if arguments.redo:  # All go at once, so that a run which resumes this one finds them missing.
        for part, unit in chosen:
            record.parts.get(part.name, {}).pop(unit.name, None)
    record.write(path)
    try:
        failed = measure_missing(chosen, settings, record, path)
    finally:
        _show(path)
    if failed:
        say("These failed, and the same command tries them again:\n  " + "\n  ".join(failed))
    return 1 if failed else 0


def _choose(names: Sequence[str], words: Sequence[str] | None, settings: Settings) -> Chosen:
    known = [part.name for part in PARTS]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"There is no part {unknown[0]!r}. Choose from {', '.join(known)}.")
    units = [(part, unit) for part in PARTS if part.name in (names or known) for unit in part.units]
    named = [(part, unit) for part, unit in units if any(word.lower() in unit.name.lower() for word in words or [""])]
    if not named:
        raise InputError(f"--model matches none of: {'; '.join(dict.fromkeys(unit.name for _, unit in units))}.")
    chosen = [(part, unit) for part, unit in named if settings.llama_cpp or not unit.needs_llama_cpp]
    if len(chosen) < len(named):
        say(f"Without --llama-cpp, {len(named) - len(chosen)} of the measurements are left out.")
    return chosen


def _show(path: Path) -> None:
    record = Record.read(path)
    if path.resolve() == pages.FIGURES.resolve():
        pages.write(record)
    print(pages.report(record))
