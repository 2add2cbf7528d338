"""The contract of an object that lives in another process."""

from abc import ABC, abstractmethod
from typing import Any


class Remote(ABC):
    """One call at a time: `start` it, then take its `result`."""

    @abstractmethod
    def start(self, method: str, *arguments: Any) -> None: ...

    @abstractmethod
    def result(self) -> Any:
        """Wait for what the call returns or raises. Raises `Lost` if the process is gone."""

    @abstractmethod
    def has_result(self, seconds: float = 0.0) -> bool:
        """Whether `result` would not wait."""

    @abstractmethod
    def stop(self) -> None:
        """End the process, whatever it is doing."""


class Lost(Exception):
    """The message completes a sentence about the process: "was killed by SIGKILL"."""
