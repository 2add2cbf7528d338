"""vLLM's `EngineArgs`: the arguments of `LLM` as an object that a script fills in. They are checked at load."""

import argparse
import dataclasses
import json
from typing import Any, Self, get_args, get_origin

from forerun.config.engine import EngineConfig
from forerun.config.fields import Changeable, spelled_as
from forerun.config.vllm import VLLM_ARGUMENTS

_Fields: Any = dataclasses.make_dataclass(
    "EngineArgs",
    [
        (each.name, each.type, dataclasses.field(default=each.default, repr=each.repr))
        for each in dataclasses.fields(EngineConfig)
    ]
    + [(name, Any, dataclasses.field(default=None, repr=False)) for name in VLLM_ARGUMENTS],
    bases=(Changeable,),
    namespace={"__post_init__": lambda self: None},
)


class EngineArgs(_Fields):
    """For `LLM.from_engine_args` and `AsyncLLM.from_engine_args`, or as `LLM(**vars(args))`."""

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Give a script's parser a flag for each of Forerun's own arguments."""
        for field in dataclasses.fields(EngineConfig):
            kind = spelled_as(field)
            how: dict[str, Any] = {"type": json.loads if get_origin(kind) is dict else kind}
            if kind is bool:
                how = {"action": argparse.BooleanOptionalAction}
            elif get_origin(kind) not in (dict, None):
                how = {"metavar": "|".join(get_args(kind))}
            default = None if field.default is dataclasses.MISSING else field.default
            sentence = field.metadata.get("help", "A Hugging Face model id, a folder, or a GGUF file.")
            parser.add_argument(
                "--" + field.name.replace("_", "-"), default=default, help=sentence.replace("%", "%%"), **how
            )
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """The script's own flags among `args` are passed over."""
        return cls(**{name: value for name, value in vars(args).items() if name in cls.__dataclass_fields__})
