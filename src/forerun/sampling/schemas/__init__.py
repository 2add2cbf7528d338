"""From a JSON schema as a client wrote it to one that llguidance can enforce."""

from forerun.sampling.schemas.document import unenforceable
from forerun.sampling.schemas.lengths import required_length
from forerun.sampling.schemas.rewriting import rewritten

__all__ = ["required_length", "rewritten", "unenforceable"]
