"""Ranks as actors on a Ray cluster. Ray starts and watches them; their exchanges do not pass through it."""

import logging
import os
from contextlib import ExitStack, suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from torch import distributed

from forerun.errors import GenerationError, InputError
from forerun.parallel.collectives import CONNECTING
from forerun.parallel.follower import Follower, Rendezvous
from forerun.parallel.lifeline import SILENCE, Lifeline, listen
from forerun.parallel.placement import Placement, divide_machine
from forerun.parallel.ranks import Ranks
from forerun.parallel.remote import Lost, Remote

_PLACING_SECONDS = 60
_RAYS_WORD = 2.0  # seconds for Ray to say why an actor is gone
_SHOW_ALL_GPUS = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
"""Otherwise Ray hides from an actor every GPU but its own, which hampers NCCL's direct transfers between them."""


class RayRanks(Ranks):
    """This process must be on one of the cluster's machines. It holds a reservation there, as each follower does."""

    def __init__(self, size: int, drafter: bool, gpus: bool, cleanup: ExitStack, threads: int | None = None) -> None:
        super().__init__(cleanup)
        _attach()
        address = ray.util.get_node_ip_address()
        placement = _reserve(size, drafter, "GPU" if gpus else "CPU", cleanup)
        actors = []
        for rank in range(1, size):
            actors.append(actor := _Actor(_options(placement, rank, gpus)))
            cleanup.callback(actor.stop)
        self.followers += actors
        self.addresses = [address]
        listeners, _ = self._call("listen", [()] * (size - 1), lambda: None)
        for rank, (actor, (machine, port)) in enumerate(zip(actors, listeners, strict=True), 1):
            self.addresses.append(machine)
            try:
                actor.lifeline = Lifeline(machine, port)
            except OSError as error:
                raise GenerationError(
                    f"Rank {rank} cannot be reached at {machine}, port {port} ({error}). "
                    "Let the cluster's machines connect to each other on every port."
                ) from error
        if gpus:
            # This process is no actor, so a task in each of its bundles asks which GPU that is.
            ask = ray.remote(lambda: ray.get_gpu_ids()[0])  # a lambda travels without this module's imports
            bundles = [0, size] if drafter else [0]
            own = ray.get([ask.options(**_options(placement, bundle, gpus)).remote() for bundle in bundles])
            first, *drafters = map(_on_gpu, own)
            theirs, _ = self._call("choose_gpu", [()] * (size - 1), lambda: None)
            self.placements = [first, *theirs, *drafters]
            return
        here = divide_machine(self.addresses.count(address), drafter, threads)
        self.placements = []
        for rank, machine in enumerate(self.addresses):
            index = self.addresses[:rank].count(machine)
            if machine == address:
                self.placements.append(here[index])
            else:
                self.followers[rank - 1].start("choose_placement", index, self.addresses.count(machine), threads)
                self.placements.append(self.followers[rank - 1].result())
        self.placements += here[-1:] if drafter else []

    def _host_rendezvous(self) -> tuple[distributed.Store, Rendezvous]:
        address = self.addresses[0]
        listener = listen(address)  # left to itself, the store would listen on every interface
        port = listener.getsockname()[1]
        store = distributed.TCPStore(
            address, port, is_master=True, timeout=CONNECTING, master_listen_fd=listener.detach()
        )
        return store, (address, port)


class _RayFollower(Follower):
    def listen(self) -> tuple[str, int]:
        """Returns its machine's address, and the port for a lifeline."""
        address = str(ray.util.get_node_ip_address())
        self._listener = listen(address)
        return address, self._listener.getsockname()[1]

    def choose_gpu(self) -> Placement:
        return _on_gpu(ray.get_gpu_ids()[0])


class _Actor(Remote):
    """Ray ends an actor when the process that made it dies."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._handle: Any = ray.remote(_RayFollower).options(**options).remote()
        self.lifeline: Lifeline | None = None
        """Ray takes a minute to give up a machine."""

    def start(self, method: str, *arguments: Any) -> None:
        self._call = getattr(self._handle, method).remote(*arguments)

    def result(self) -> Any:
        while not self.has_result(0.25):
            pass
        if not self._is_done(_RAYS_WORD):
            raise Lost(f"was lost (its process is gone, or its machine has been off the network for {SILENCE} seconds)")
        try:
            return ray.get(self._call)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            reason = str(error).strip().splitlines()[-1].strip(" \t.")
            raise Lost(f"was lost (Ray says: {reason})") from error

    def has_result(self, seconds: float = 0.0) -> bool:
        return self._is_done(seconds) or (self.lifeline is not None and self.lifeline.is_cut())

    def stop(self) -> None:
        if self.lifeline:
            self.lifeline.close()
        if ray.is_initialized():  # else this call would start Ray again
            with suppress(ray.exceptions.RayError):
                ray.kill(self._handle)

    def _is_done(self, seconds: float) -> bool:
        return bool(ray.wait([self._call], timeout=seconds)[0])


def _attach() -> None:
    if ray.is_initialized():
        return
    try:
        ray.init(address=os.environ.get("RAY_ADDRESS") or "auto", logging_level=logging.WARNING)
    except ConnectionError as error:
        raise InputError(
            "No Ray cluster was found. Run `ray start --head` on this machine and `ray start --address HOST:PORT` on "
            "each other one, or leave out distributed_executor_backend to use this machine alone."
        ) from error


def _reserve(size: int, drafter: bool, resource: str, cleanup: ExitStack) -> Any:
    """A bundle for each rank, then the drafter's. Rank 0's and the drafter's are on this machine."""
    here = {resource: 1.0, f"node:{ray.util.get_node_ip_address()}": 0.001}
    bundles = [here, *[{resource: 1.0}] * (size - 1), *[here] * drafter]
    total = int(ray.cluster_resources().get(resource, 0))
    if total < len(bundles):
        raise InputError(
            f"tensor_parallel_size {size} needs {len(bundles)} {resource}s here, but the Ray cluster has {total}. "
            "Add a machine with `ray start --address HOST:PORT`, or use fewer ranks."
        )
    # GPUs gain from short links; CPUs gain from each further machine's memory.
    placement = ray.util.placement_group(bundles, strategy="PACK" if resource == "GPU" else "SPREAD")
    cleanup.callback(lambda: ray.is_initialized() and ray.util.remove_placement_group(placement))
    if not placement.wait(_PLACING_SECONDS):
        raise InputError(
            f"Ray found no {len(bundles)} free {resource}s, with {1 + drafter} on this machine, in {_PLACING_SECONDS} "
            "seconds. See what holds them with `ray status`."
        )
    return placement


def _options(placement: Any, bundle: int, gpus: bool) -> dict[str, Any]:
    strategy = PlacementGroupSchedulingStrategy(placement, bundle)
    options = {"num_cpus": int(not gpus), "num_gpus": int(gpus), "scheduling_strategy": strategy}
    return options | {"runtime_env": {"env_vars": _SHOW_ALL_GPUS}} if gpus else options


def _on_gpu(reserved: int | str) -> Placement:
    """Ray names a GPU as the CUDA_VISIBLE_DEVICES of `ray start` does, and CUDA by its place in this process's."""
    gpu, visible = str(reserved).strip(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None and gpu.isdecimal():
        return Placement(f"cuda:{gpu}")
    names = [name.strip() for name in (visible or "").split(",")]
    if gpu not in names:
        raise InputError(
            f"Ray has reserved the GPU {gpu}, but CUDA_VISIBLE_DEVICES is {visible or 'not set'} here. "
            "Give Forerun the same value as `ray start`."
        )
    return Placement(f"cuda:{names.index(gpu)}")
