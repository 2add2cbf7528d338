"""vLLM's `EngineArgs`: the arguments of `LLM` as an object that a script fills in. They are checked at load."""

import argparse
import dataclasses
import json
from typing import Any, Self, get_args, get_origin

from forerun.compat.vllm import VLLM_ARGUMENTS
from forerun.config.engine import EngineConfig
from forerun.config.validation import Settings, documented, flag_help, refuse_unknown, spelled_as

_Fields: Any = dataclasses.make_dataclass(
    "EngineArgs",
    [
        (each.name, each.type, dataclasses.field(default=each.default, repr=each.repr))
        for each in dataclasses.fields(EngineConfig)
    ]
    + [(name, Any, dataclasses.field(default=None, repr=False)) for name in VLLM_ARGUMENTS],
    bases=(Settings,),
)


class EngineArgs(_Fields):
    """The arguments of `LLM` as an object whose fields can be assigned. They are checked when the model loads.

    It is for `LLM.from_engine_args`, `AsyncLLM.from_engine_args` or `LLM(**vars(args))`. `AsyncEngineArgs` is another
    name for it.
    """

    def __new__(cls, *args: Any, **given: Any) -> Self:
        refuse_unknown(given, cls.__dataclass_fields__, f"argument of {cls.__name__}")
        return super().__new__(cls)

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Give a script's parser a flag for each of Forerun's own arguments."""
        for name, field in documented(EngineConfig).items():
            kind = spelled_as(field)
            how: dict[str, Any] = {"type": json.loads if get_origin(kind) is dict else kind}
            if kind is bool:
                how = {"action": argparse.BooleanOptionalAction}
            elif get_origin(kind) not in (dict, None):
                how = {"metavar": "|".join(get_args(kind))}
            default = None if field.is_required() else field.default
            sentence = flag_help(field).replace("%", "%%")
            parser.add_argument("--" + name.replace("_", "-"), default=default, help=sentence, **how)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Read the flags that `add_cli_args` added. The script's own flags among `args` are passed over."""
        return cls(**{name: value for name, value in vars(args).items() if name in cls.__dataclass_fields__})
