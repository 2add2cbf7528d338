"""What the server needs of a model, whatever it computes."""

import importlib
from abc import ABC, abstractmethod
from typing import ClassVar

from forerun.config import EngineConfig
from forerun.config.room import Room
from forerun.server.metrics import ModelMetrics
from forerun.server.settings import ModelConfig


class Model(ABC):
    """A loaded model. Making one loads it, on a thread of its own, while other models go on serving."""

    kind: ClassVar[str]
    """As `/v1/models` gives it."""
    purpose: ClassVar[str]
    """Follows its name in the refusal of a route that is for another kind: "embeds text, at /v1/embeddings"."""
    libraries: ClassVar[tuple[str, ...]] = ()
    """The modules that a load would import."""

    max_model_len: int
    max_num_seqs = 1
    """Requests that run at once, and so do not count as queued."""

    def __init__(self, config: ModelConfig, metrics: ModelMetrics, room: Room) -> None:
        """A subclass calls `room.reserve` before it reads any weights."""
        self.name = config.names[0]
        self.metrics = metrics

    @classmethod
    @abstractmethod
    def claims(cls, config: EngineConfig) -> bool:
        """Whether the model that `config` names is of this kind, to judge by its small files."""

    @classmethod
    def prepare(cls, config: EngineConfig) -> object:
        """Do the parts of a load that would stop every other thread, or whose memory never comes back.

        A server of several models calls it for each before it serves, and keeps the result for good.
        """
        return [importlib.import_module(name) for name in cls.libraries]

    @property
    def failure(self) -> str | None:
        """Why it can take no more requests, if it cannot."""
        return None

    @property
    def is_learning(self) -> bool:
        return False

    @abstractmethod
    def close(self) -> None:
        """Free the weights and stop all threads. No request is running."""
