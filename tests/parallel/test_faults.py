"""What is refused, and what happens when a process dies."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from unittest import mock

import psutil
import pytest

from forerun import LLM, GenerationError, InputError, SamplingParams
from forerun.ops import create_ops
from forerun.parallel.local import LocalRanks
from forerun.parallel.placement import Placement
from forerun.parallel.ranks import Ranks
from tests.tiny import write_tiny_model

pytestmark = pytest.mark.ranks


def children(name):
    return [child for child in psutil.Process().children() if name in child.cmdline()]


def test_a_size_that_does_not_divide_the_heads_is_refused_before_loading(tmp_path):
    folder = write_tiny_model(tmp_path)
    (folder / "model.safetensors").write_bytes(b"never read")
    with pytest.raises(InputError, match=r"is 3, which does not divide the 4 attention heads.*among 1, 2, 4 ranks"):
        LLM(folder, tensor_parallel_size=3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tensor_parallel_size": 0}, "tensor_parallel_size"),
        ({"tensor_parallel_size": 4, "speculative_draft_tensor_parallel_size": 2}, "on one rank or on all"),
        ({"speculative_async": True, "speculative_model": "[ngram]"}, "speculative_async is set, but"),
        ({"speculative_async": True, "speculative_config": {"verification": "rejection"}}, "does not share"),
        ({"distributed_executor_backend": "ray"}, "there is one rank"),
        ({"tensor_parallel_size": 2, "distributed_executor_backend": "mpi"}, "distributed_executor_backend"),
    ],
)
def test_settings_that_cannot_work_are_refused(tiny_target, arguments, message):
    with pytest.raises(InputError, match=message):
        LLM(tiny_target, **arguments)


def test_a_rank_that_dies_before_it_has_joined_is_not_waited_for():
    class Unlucky(LocalRanks):
        def _host_rendezvous(self):
            children("Follower")[0].kill()
            return super()._host_rendezvous()

    with ExitStack() as cleanup, pytest.raises(GenerationError, match=r"not start\. Rank 1 was killed") as raised:
        Unlucky(2, [Placement("cpu")] * 2, cleanup).connect(create_ops(threads=1), "auto")
    assert isinstance(raised.value.__cause__, ConnectionError)  # not the store's timeout


@pytest.mark.parametrize(("own", "used"), [(None, "lo"), ("eth7", "eth7")])
def test_nccl_is_kept_to_loopback_without_a_trace_in_the_environment(monkeypatch, own, used):
    name, seen = "NCCL_SOCKET_IFNAME", []
    monkeypatch.setenv(name, own) if own else monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(Ranks, "connect", lambda *_: seen.append(os.environ[name]))
    monkeypatch.setattr(subprocess, "Popen", lambda *_, env, **__: seen.append(env[name]) or mock.Mock())
    with ExitStack() as cleanup:
        LocalRanks(2, [Placement("cuda:0"), Placement("cuda:1")], cleanup).connect(None, "auto")
    assert seen == [used, used]
    assert os.environ.get(name) == own


def test_when_a_rank_dies_every_request_fails_with_the_cause(tiny_target):
    cores = os.sched_getaffinity(0)
    with LLM(tiny_target, tensor_parallel_size=2, speculative_model=None) as llm:
        assert os.sched_getaffinity(0) == cores
        (follower,) = children("Follower")
        params = SamplingParams(max_tokens=500, ignore_eos=True, n=2)
        updates = llm.stream("the", params)
        next(updates)
        follower.kill()
        errors = [update.error for update in updates if update.finish_reason]
        assert len(errors) == 2
        assert all("Rank 1 was killed" in error for error in errors)
        with pytest.raises(GenerationError, match="Rank 1 was killed"):
            llm.generate("the")
    assert not follower.is_running()


def test_a_script_needs_no_main_guard_and_its_children_do_not_survive_its_sigkill(tiny_target, tiny_drafter, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os\n"
        "from forerun import LLM, SamplingParams\n"
        f"llm = LLM({str(tiny_target)!r}, tensor_parallel_size=2,\n"
        f"    speculative_model={str(tiny_drafter)!r}, speculative_async=True)\n"
        "output = llm.generate('the', SamplingParams(max_tokens=12, ignore_eos=True))[0]\n"
        "if os.fork():\n"  # the fork keeps every connection open, so their closing cannot be what ends the children
        "    print(len(output.outputs[0].token_ids), flush=True)\n"
        "os.read(0, 1)\n"
        "os._exit(0)\n"
    )
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"12\n"
        descendants = psutil.Process(process.pid).children(recursive=True)
        (fork,) = [child for child in descendants if str(script) in child.cmdline()]
        assert len(descendants) == 3
        process.kill()
        for _ in range(300):
            if (living := list(filter(_lives, descendants))) == [fork]:
                break
            time.sleep(0.1)
        assert living == [fork]


def _lives(process):
    """In a container, nothing may be there to reap an orphan."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
