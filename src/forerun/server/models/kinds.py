"""The kinds of model that the server can serve."""

from forerun.server.models.base import Model
from forerun.server.models.encoders import EmbeddingModel, Reranker
from forerun.server.models.language import LanguageModel

KINDS: tuple[type[Model], ...] = (EmbeddingModel, Reranker, LanguageModel)
"""The first that claims a model loads it."""
