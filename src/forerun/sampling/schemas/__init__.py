"""From a JSON schema as a client wrote it to one that llguidance can enforce."""

from forerun.sampling.schemas.document import unenforceable
from forerun.sampling.schemas.rewriting import rewritten
from forerun.sampling.schemas.sizes import Sizes, measure

__all__ = ["Sizes", "measure", "rewritten", "unenforceable"]
