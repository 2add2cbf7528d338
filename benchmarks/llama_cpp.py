"""A build of llama.cpp: it writes the GGUF files, and is the engine that Forerun is compared with."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2
from tqdm import tqdm

from forerun.bench.peers.server import ServerMode
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.drafters.siblings import sibling_of
from forerun.errors import GenerationError, InputError
from forerun.ops.threads import available_threads
from forerun.runtime.spec import read_spec

_CONVERTER = "convert_hf_to_gguf.py"
_START_SECONDS = 600
_LOG_CHARACTERS = 1500


@dataclass(frozen=True)
class LlamaCpp:
    programs: Path
    converter: Path
    files: Path
    """Where the GGUF files are kept from one run to the next."""

    @classmethod
    def find(cls, folder: Path, files: Path) -> "LlamaCpp":
        """`folder` holds the source and the built programs, at any depth."""

        def nearest(name: str) -> Path:
            if not (paths := [path for path in folder.resolve().rglob(name) if path.is_file()]):
                raise InputError(f"{folder} holds no {name}. Give the folder in which llama.cpp was cloned and built.")
            return min(paths, key=lambda path: (len(path.parts), path))

        programs = nearest("llama-server").parent
        for name in ("llama-quantize", "llama-perplexity"):
            if not (programs / name).is_file():
                raise InputError(f"{programs} holds no {name}. Build that target of llama.cpp too.")
        return cls(programs, nearest(_CONVERTER), files.resolve())

    def version(self) -> str:
        printed = _run([self.programs / "llama-server", "--version"])
        return found[1] if (found := re.search(r"^version: (.+)$", printed, re.MULTILINE)) else "unknown"

    def file(self, model: str, kind: str) -> Path:
        """The model as a GGUF file of a type such as BF16 or Q4_K_M. It is written if it is not there yet."""
        path = self.files / f"{model.rpartition('/')[2]}-{kind}.gguf"
        if path.exists():
            return path
        partial = path.with_suffix(".partial")
        if kind == "BF16":
            checkpoint = Checkpoint.open(model)
            checkpoint.fetch_weights()
            command = [sys.executable, self.converter, checkpoint.folder, "--outtype", "bf16", "--outfile", partial]
        else:
            command = [self.programs / "llama-quantize", self.file(model, "BF16"), partial, kind]
        tqdm.write(f"Writing {path}", sys.stderr)
        self.files.mkdir(parents=True, exist_ok=True)
        _run(command)
        return partial.replace(path)

    def speculation(self, model: str) -> dict[str, list[str]]:
        """The flags of each setting that is tried. Its draft model must have the target's vocabulary."""
        short = ["--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "3"]
        flags = {"ngram-mod": ["--spec-type", "ngram-mod"], "ngram-simple": ["--spec-type", "ngram-simple", *short]}
        if sibling := sibling_of(read_spec(Checkpoint.open(model))):
            draft = ["--model-draft", str(self.file(sibling, "Q8_0")), "--spec-draft-n-max", "3"]
            flags["draft-simple"] = ["--spec-type", "draft-simple,ngram-mod", *draft]
        return flags

    @contextmanager
    def serving(self, file: Path, flags: Sequence[str]) -> Iterator[ServerMode]:
        """A server on loopback. It copies the weights to memory that has huge pages, as Forerun's weights do."""
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            port = placeholder.getsockname()[1]
        command = [self.programs / "llama-server", "--model", file, "--host", "127.0.0.1", "--port", str(port)]
        command += ["--threads", str(available_threads()), "--ctx-size", "4096", "--parallel", "1", "--cache-ram", "0"]
        command += ["--flash-attn", "on", "--load-mode", "none", "--reasoning-format", "none", *flags]
        environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        with (
            tempfile.NamedTemporaryFile(prefix="llama-server-") as log,
            subprocess.Popen(command, stdout=log, stderr=log, env=environment) as server,
        ):
            try:
                url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _START_SECONDS
                while not _is_ready(url):
                    if server.poll() is not None or time.monotonic() > deadline:
                        printed = Path(log.name).read_text(errors="replace")[-_LOG_CHARACTERS:]
                        raise GenerationError(f"llama-server did not start:\n{printed}")
                    time.sleep(0.1)
                yield ServerMode("llama.cpp", url, str(file))
            finally:
                server.kill()

    def perplexity(self, file: Path, text: str, piece: int, pieces: int) -> float:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as written:
            print(text, file=written, flush=True)  # It drops one final newline.
            command = [self.programs / "llama-perplexity", "--model", file, "--file", written.name, "--no-escape"]
            command += ["--ctx-size", str(piece), "--chunks", str(pieces), "--threads", str(available_threads())]
            printed = _run(command)
        if not (found := re.search(r"Final estimate: PPL = ([\d.]+)", printed)):
            raise GenerationError(f"llama-perplexity gave no estimate:\n{printed[-_LOG_CHARACTERS:]}")
        return float(found[1])


def _is_ready(url: str) -> bool:
    with suppress(httpx2.HTTPError):
        return httpx2.get(f"{url}/health", trust_env=False).status_code == 200
    return False


def _run(command: Sequence[str | Path]) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        raise GenerationError(f"{' '.join(map(str, command))} failed:\n{done.stdout[-_LOG_CHARACTERS:]}")
    return done.stdout
