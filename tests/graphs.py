"""Graphs without a GPU. A "graph" here is the captured work itself, which sees only the static tensors."""

from forerun.ops.cpu import CpuOps
from forerun.ops.cuda.graphs import BUCKETS, CudaGraphs
from forerun.ops.platform import HostPlatform


class Replays:
    """A recorder that notes which graph each replay was of, in the order of their capture."""

    def __init__(self):
        self.graphs, self.replayed = 0, []

    def __call__(self, work):
        index, self.graphs = self.graphs, self.graphs + 1
        return lambda: (self.replayed.append(index), work())


class QueueingPlatform(HostPlatform):
    """Is loaded and timed as a GPU is."""

    queues_work = True


def give_graphs(patch, record, kind=CpuOps):
    """Makes a back end capture its passes with `record`. `patch` is like `setattr`."""

    def new_graphs(ops, most_rows, most_pages):
        return CudaGraphs(ops.device, record, [rows for rows in BUCKETS if rows < 2 * most_rows], most_pages)

    patch(kind, "new_graphs", new_graphs)
    patch(kind, "can_capture", True)
