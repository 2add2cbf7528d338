"""The settings of the server itself; the engine's are in `forerun.config`."""

import re
from dataclasses import dataclass, field
from typing import Any

from forerun.chat.defaults import SamplingDefaults
from forerun.chat.formats import ToolFormat
from forerun.chat.thoughts import ReasoningParser
from forerun.config.sampling import GENERATION_CONFIG_FIELDS, defaults_in
from forerun.errors import InputError
from forerun.server.access import Cors, Tls


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    model_names: tuple[str, ...]
    """What requests may call the model. Answers and metrics use the first."""
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    max_queued_requests: int = 1024
    """Samples that may wait beyond the engine's `max_num_seqs`."""
    max_n: int = 128
    """Most samples that one request may ask for."""
    shutdown_timeout: float = 30.0
    tool_format: ToolFormat | None = None
    """By default it is told from the chat template."""
    reasoning_parser: ReasoningParser | None = None
    """The format of thoughts. By default it is told from the chat template."""
    use_generation_config: bool = True
    override_generation_config: dict[str, Any] = field(default_factory=dict)
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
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
        if unknown := sorted(self.override_generation_config.keys() - GENERATION_CONFIG_FIELDS.keys()):
            known = ", ".join(GENERATION_CONFIG_FIELDS)
            raise InputError(f"--override-generation-config cannot set {', '.join(unknown)}. It takes {known}.")
        self.sampling_defaults({})

    @property
    def checks_hosts(self) -> bool:
        """A key keeps foreign pages out by itself, and a server on the network cannot know all its names."""
        return bool(self.allowed_hosts) or (self.on_loopback and not self.api_keys)

    def sampling_defaults(self, generation_config: dict[str, Any]) -> SamplingDefaults:
        recommended = defaults_in(generation_config) if self.use_generation_config else {}
        defaults = SamplingDefaults(recommended, defaults_in(self.override_generation_config))
        try:
            defaults.params({})
        except InputError as error:
            raise InputError(f"A sampling default is wrong: {error} See --override-generation-config.") from error
        return defaults
