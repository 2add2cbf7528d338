"""The settings of the server and of each model that it lists; the engine's are in `forerun.config`."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from forerun.chat.defaults import SamplingDefaults
from forerun.chat.formats import ToolFormat
from forerun.chat.thoughts import ReasoningParser
from forerun.config import EngineConfig
from forerun.config.sampling import GENERATION_CONFIG_FIELDS, defaults_in
from forerun.errors import InputError
from forerun.server.access import Cors, Tls


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """One model that the server lists."""

    names: tuple[str, ...]
    """What requests may call it. Answers and metrics use the first."""
    engine: EngineConfig
    parent: str | None = None
    """The name of an adapter's base."""
    idle_timeout: float | None = None
    """Seconds, or below zero for never. By default a server's only model stays, and others leave after a while."""
    max_n: int = 128
    """Most samples that one request may ask for."""
    one_user_per_key: bool = False
    """Whether all requests of a key, or of a server without keys, share lookup's earlier answers."""
    tool_format: ToolFormat | None = None
    """By default it is told from the chat template."""
    reasoning_parser: ReasoningParser | None = None
    """The format of thoughts. By default it is told from the chat template."""
    use_generation_config: bool = True
    override_generation_config: dict[str, Any] = field(default_factory=dict)
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not all(self.names):
            raise InputError("--served-model-name is empty. Give a name, or leave it out.")
        if math.isnan(self.idle_timeout or 0):
            raise InputError("--idle-timeout must be a number of seconds, or -1 for never.")
        if unknown := sorted(self.override_generation_config.keys() - GENERATION_CONFIG_FIELDS.keys()):
            known = ", ".join(GENERATION_CONFIG_FIELDS)
            raise InputError(f"--override-generation-config cannot set {', '.join(unknown)}. It takes {known}.")
        self.sampling_defaults({})

    def sampling_defaults(self, generation_config: dict[str, Any]) -> SamplingDefaults:
        recommended = defaults_in(generation_config) if self.use_generation_config else {}
        defaults = SamplingDefaults(recommended, defaults_in(self.override_generation_config))
        try:
            defaults.params({})
        except InputError as error:
            raise InputError(f"A sampling default is wrong: {error} See --override-generation-config.") from error
        return defaults


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    max_queued_requests: int = 1024
    """Samples that may wait beyond the loaded models' `max_num_seqs`."""
    memory_gb: float | None = None
    memory_share: float | None = None
    """Two bounds on the memory of the process with all its models: in gigabytes, and as a share of the device's."""
    shutdown_timeout: float = 30.0
    access_log: bool = True
    root_path: str = ""
    """The prefix under which a proxy serves the routes."""
    on_loopback: bool = True
    allowed_hosts: tuple[str, ...] = ()
    """What a request's `Host` may be, besides this machine's own names."""
    cors: Cors = field(default_factory=Cors)
    tls: Tls = field(default_factory=Tls)

    def __post_init__(self) -> None:
        if any(not key or key != key.strip() for key in self.api_keys):
            raise InputError("An API key is empty, or begins or ends with a space. Give a key, or leave the flag out.")
        for host in self.allowed_hosts:
            if not re.fullmatch(r"\*|[\w.-]+|\[[\da-fA-F:.]+\]", host):
                raise InputError(
                    f'--allowed-hosts takes "*" or names such as "llm.example", with no port, not {host!r}.'
                )
        if self.root_path and not re.fullmatch(r"(/[^/?#\s]+)+", self.root_path):
            raise InputError(f"--root-path must be a path such as /llm, not {self.root_path!r}.")
        if self.memory_gb is not None and not 0 < self.memory_gb <= 1e6:
            raise InputError(f"--memory-gb must be a number of gigabytes above 0, not {self.memory_gb:g}.")

    @property
    def checks_hosts(self) -> bool:
        """A key keeps foreign pages out by itself, and a server on the network cannot know all its names."""
        return bool(self.allowed_hosts) or (self.on_loopback and not self.api_keys)
