"""How much sooner does a long prompt's first token come after a restart, with the prefix cache on disk?

python benchmarks/restart.py HuggingFaceTB/SmolLM2-135M-Instruct

Each start is a new process. Before the last one, Linux is told to drop its own copies of the files, as a reboot would.
"""

import argparse
import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from forerun import LLM, SamplingParams

TEXT = "".join(path.read_text() for path in sorted(Path(__file__).parents[1].glob("docs/*.md")))


def first_token(model: str, folder: str, length: int) -> tuple[float, list[int]]:
    """The seconds until it comes, and the whole answer."""
    with LLM(model, prefix_cache_dir=folder) as llm:
        prompt = llm.engine.tokenizer.encode(TEXT[: 10 * length])[:length]
        began = time.perf_counter()
        updates = list(llm.stream(prompt, SamplingParams(temperature=1, seed=0, max_tokens=32, ignore_eos=True)))
    return updates[0].time - began, [token for update in updates for token in update.token_ids]


def drop_from_memory(path: Path) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=4000, help="of the prompt")
    arguments = parser.parse_args()
    answers = []
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as starts:
        for name in ("Empty folder", "After a restart", "After a reboot"):
            files = list(Path(folder).glob("*/*"))
            for path in files if name == "After a reboot" else ():
                drop_from_memory(path)
            size = sum(path.stat().st_size for path in files)
            seconds, answer = starts.submit(first_token, arguments.model, folder, arguments.tokens).result()
            answers.append(answer)
            print(
                f"{name}: {seconds:.2f} s, {size / 1e9:.2f} GB on disk, same text: {answer == answers[0]}", flush=True
            )


if __name__ == "__main__":
    main()
