"""On a real Ray cluster of one machine, which is kept to loopback."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from forerun import LLM, GenerationError, InputError, SamplingParams

pytestmark = pytest.mark.ranks


@pytest.fixture(scope="module")
def cluster():
    # A short folder, since Ray puts Unix sockets in it.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on Linux too, this means loopback only
        patch.setenv("RAY_ADDRESS", f"127.0.0.1:{port}")
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        # Without this file, Ray asks the clouds' metadata services where it is, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        flags = f"--head --block --port={port} --node-ip-address=127.0.0.1 --num-cpus=2 --num-gpus=2"
        flags += f" --include-dashboard=false --disable-usage-stats --object-store-memory=80000000 --temp-dir={home}"
        log = Path(home, "log")
        with log.open("w") as output:
            head = psutil.Popen(
                [sys.executable, "-m", "ray.scripts.scripts", "start", *flags.split()],
                env=os.environ | {"HOME": home, "PYTHONUNBUFFERED": "1", "RAY_enable_worker_prestart": "0"},
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        import ray

        try:
            for _ in range(1200):  # two minutes
                if "--block" in log.read_text() or head.poll() is not None:
                    break
                time.sleep(0.1)
            assert "--block" in log.read_text() and head.poll() is None, f"Ray did not start:\n{log.read_text()}"
            yield head
        finally:
            ray.shutdown()
            for process in [*head.children(recursive=True), head] if head.poll() is None else []:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            head.wait()


def is_follower(process):
    with suppress(psutil.Error):  # Ray's idle workers come and go
        return "RayFollower" in " ".join(process.cmdline())
    return False


def test_more_ranks_than_the_cluster_has_room_for_are_refused(cluster, tiny_target):
    with pytest.raises(InputError, match="needs 4 CPUs here, but the Ray cluster has 2"):
        LLM(tiny_target, tensor_parallel_size=4, distributed_executor_backend="ray")


def test_ranks_on_one_machine_see_all_of_its_gpus_and_each_takes_its_own(cluster, monkeypatch):
    """Ray reserves GPUs that it was only told of. One that hid the others would make each rank's GPU its first."""
    from forerun.parallel.cluster import RayRanks, _on_gpu

    with ExitStack() as cleanup:
        assert {each.device for each in RayRanks(2, False, True, cleanup).placements} == {"cuda:0", "cuda:1"}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 1")
    assert _on_gpu("1").device == "cuda:1"
    with pytest.raises(InputError, match="reserved the GPU 0"):
        _on_gpu("0")


def test_ranks_on_ray_write_the_same_text_until_one_dies(cluster, tiny_target, tiny_drafter):
    params = SamplingParams(temperature=0.7, seed=1, max_tokens=24, ignore_eos=True)
    with LLM(tiny_target, speculative_model=None) as alone:
        expected = alone.generate("the and of", params)[0].outputs
    settings = {"model": str(tiny_drafter), "shape": [2, 1]}
    with LLM(
        tiny_target, tensor_parallel_size=2, distributed_executor_backend="ray", speculative_config=settings
    ) as llm:
        (output,) = llm.generate("the and of", params)
        assert output.outputs == expected
        assert output.speculation.accepted > 0
        (follower,) = filter(is_follower, cluster.children(recursive=True))
        follower.send_signal(signal.SIGKILL)
        with pytest.raises(GenerationError, match="Rank 1 was lost"):
            llm.generate("the and of", params)
