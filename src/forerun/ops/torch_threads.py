"""PyTorch's number of threads, which each of a program's own threads has for itself."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

_default = threading.Lock()


def set_own_torch_threads(count: int) -> None:
    """For the calling thread alone. `torch.set_num_threads` also sets the default of threads that are yet to start."""
    if torch.get_num_threads() == count:
        return
    with _default:
        usual: list[int] = []
        _on_a_new_thread(lambda: usual.append(torch.get_num_threads()))
        torch.set_num_threads(count)
        _on_a_new_thread(lambda: torch.set_num_threads(*usual))


@contextmanager
def restoring_torch_threads() -> Iterator[None]:
    """For running a model on a thread that belongs to the caller, since the C++ core makes PyTorch serial there."""
    before = torch.get_num_threads()
    try:
        yield
    finally:
        set_own_torch_threads(before)


def _on_a_new_thread(call: Callable[[], None]) -> None:
    thread = threading.Thread(target=call)
    thread.start()
    thread.join()
