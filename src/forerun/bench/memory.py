"""The most memory that one set of settings takes. Only a process of its own can show that."""

import dataclasses
import pickle
import subprocess
import sys

import psutil

from forerun.bench.local import EngineMode
from forerun.bench.mode import Question
from forerun.config import EngineConfig
from forerun.engine import Engine
from forerun.errors import ForerunError, GenerationError
from forerun.llm import LLM
from forerun.ops import create_ops

_MOST_TOKENS = 16


def peak_memory(config: EngineConfig, question: Question) -> int:
    """Bytes, for loading the models and beginning an answer: of the host's memory, or on a GPU of the card's."""
    most = min(question.params.max_tokens or _MOST_TOKENS, _MOST_TOKENS)
    short = question._replace(params=dataclasses.replace(question.params, max_tokens=most, min_tokens=0))
    command = [sys.executable, "-P", "-c", f"from {__name__} import _report; _report()"]
    child = subprocess.run(command, input=pickle.dumps((config, short)), stdout=subprocess.PIPE)
    if child.returncode:
        raise GenerationError(f"The process that measures memory ended with status {child.returncode}.")
    outcome = pickle.loads(child.stdout)
    if isinstance(outcome, ForerunError):
        raise outcome
    return outcome


def _report() -> None:
    config, question = pickle.load(sys.stdin.buffer)
    results, sys.stdout = sys.stdout.buffer, sys.stderr
    outcome: int | ForerunError
    try:
        outcome = _measure(config, question)
    except ForerunError as error:
        outcome = error
    except KeyboardInterrupt:  # the parent got it too, and says so
        return
    pickle.dump(outcome, results)


def _measure(config: EngineConfig, question: Question) -> int:
    with LLM.around(Engine(config)) as llm:
        EngineMode(llm).answer([question])
        if peak := create_ops(config.backend, config.device, threads=1).platform.peak_memory():
            return peak
        children = psutil.Process().children(recursive=True)
        return own_peak_memory() + sum(child.memory_info().rss for child in children)


def own_peak_memory() -> int:
    """The most bytes that this process has had resident."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # where getrusage would count the parent's peak too
        with open("/proc/self/status") as status:
            return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM:"))
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
