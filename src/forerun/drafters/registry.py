"""Every kind of drafter, and those that are used without being named."""

from forerun.drafters.forced import ForcedSpec
from forerun.drafters.head.spec import HeadDrafterSpec
from forerun.drafters.lookup import LookupSpec
from forerun.drafters.model_spec import DraftModelSpec, GeneralDrafterSpec
from forerun.drafters.published.spec import PublishedSpec
from forerun.drafters.spec import DrafterSpec

KINDS: list[type[DrafterSpec]] = [
    ForcedSpec,
    LookupSpec,
    PublishedSpec,
    HeadDrafterSpec,
    DraftModelSpec,  # last, since it claims any checkpoint
]
"""What `speculative_model` can name, by a keyword or by a checkpoint."""

AUTO: list[type[DrafterSpec]] = [PublishedSpec, DraftModelSpec, GeneralDrafterSpec, HeadDrafterSpec]
"""Best first. "auto" takes the first that it finds and has room for, and each later one that `joins_others`."""

ALWAYS: list[type[DrafterSpec]] = [LookupSpec, ForcedSpec]
"""These cost next to nothing, so they guess beside whatever else was chosen."""
