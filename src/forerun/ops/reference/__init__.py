"""The back end in plain PyTorch: the definition of each operation, and the fallback where the C++ core was not built.

PyTorch's sums depend on the batch's shape, so it promises the target's distribution but not the same bits.
"""

from forerun.ops.reference.backend import ReferenceOps
from forerun.ops.reference.sample import filtered

__all__ = ["ReferenceOps", "filtered"]
