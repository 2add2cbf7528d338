"""One worker on several devices: tensor parallelism, and a drafter with a device of its own.

A family says how each of its matrices is split, and each rank records its own program from that:

- Queries, keys, values, the KV cache and recurrent layers are split by heads. With fewer key heads than ranks, each is
  held by the ranks that read it.
- An MLP's gate and up projections are split by outputs. Its down projection and attention's output are split by
  inputs, and end in a sum over the ranks. Each expert is split as an MLP is, and every rank holds the whole router.
- Embeddings and the output layer are split by tokens.

Sums add the parts in rank order, so a row's bits do not depend on its batch. They go through NCCL between GPUs, shared
memory between local CPU ranks, and gloo otherwise. The hidden states between layers are whole on every rank, so a
drafter reads them on rank 0 with no further exchange.
"""

from forerun.parallel.executor import ParallelExecutor

__all__ = ["ParallelExecutor"]
