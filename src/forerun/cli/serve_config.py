"""The YAML file of `forerun serve --config`. Its keys are the command's flags, as in vLLM, and a list of `models`."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import typer
import yaml
from typer.core import TyperCommand

from forerun.cli.flags import json_object
from forerun.compat.vllm import VLLM_FLAGS
from forerun.config.validation import refuse_unknown
from forerun.errors import InputError

_MOST_BYTES = 1 << 20
_TAG = "tag:yaml.org,2002:"
_VARIABLE = re.compile(r"\$(\{.*\}|\(.*\)|[A-Z_][A-Z\d_]*)(/.*)?")


class Setting(NamedTuple):
    value: Any
    """As the command line would have given it."""
    place: str | None = None
    """Its file and line, unless it was typed."""


Section = dict[str, Setting]
"""By the names of the command's parameters."""


def typed_settings(context: Any) -> Section:
    """The parameters that a parsed command line gave."""
    typed = (name for name in context.params if context.get_parameter_source(name).name == "COMMANDLINE")
    return {name: Setting(context.params[name]) for name in typed if context.params[name] not in (None, (), [])}


@contextmanager
def at(place: str | None) -> Iterator[None]:
    """Say where in the file the cause of a refusal is."""
    try:
        yield
    except (InputError, typer.BadParameter) as error:
        if place is None:
            raise
        message = error.format_message() if isinstance(error, typer.BadParameter) else error
        raise InputError(f"{place}: {message}") from None


def place_of_fault(section: Section, check: Callable[[Section], object], fault: InputError) -> str | None:
    """That of the last setting without which `check` would not raise this `fault`."""
    for name in reversed(section):
        try:
            check({other: setting for other, setting in section.items() if other != name})
        except InputError as error:
            if str(error) == str(fault):
                continue
        return section[name].place
    return None


class ConfigFile:
    """Each key is spelled as a flag and parsed by `command`, so it means in the file what it means when typed."""

    def __init__(self, path: str, command: TyperCommand, model_keys: Collection[str]) -> None:
        """`model_keys` are the parameters that each model may have for itself."""
        self._path, self._command, self._model_keys = path, command, model_keys
        self._flags = {
            flag: option
            for option in command.params
            for flag in (*option.opts, *option.secondary_opts)
            if flag.startswith("--") and flag != "--config"
        }
        self._loader = yaml.SafeLoader("")
        self.models: list[Section] = []
        data = self._read()
        try:
            if (root := yaml.compose(data, yaml.SafeLoader)) is None:
                raise InputError(f"{path} is empty. Give it settings, such as `model: NAME`.")
            self.shared = self._section(root, is_model=False)
            """The settings outside the list of models."""
        except yaml.MarkedYAMLError as error:
            begun = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
            hint = " The file has a no-break space, which YAML takes for a letter." if b"\xc2\xa0" in data else ""
            problem = re.sub(r"(?<=alias) .*|(?<=handle) .*", "", str(error.problem))  # The word may be an API key.
            message = f"This is not YAML: {problem}{begun}.{hint}"
            raise InputError(f"{self._place(error.problem_mark)}: {message}") from None
        except yaml.reader.ReaderError as error:
            line = data[: error.position].count(b"\n") + 1
            raise InputError(f"{path}, line {line}: This is not text ({error.reason}). Save it as UTF-8.") from None
        except RecursionError:
            raise InputError(f"{path} nests too deeply, or refers to itself.") from None

    def _read(self) -> bytes:
        try:
            with Path(self._path).expanduser().open("rb") as file:
                data = file.read(_MOST_BYTES + 1)
        except OSError as error:
            raise InputError(f"--config names {self._path}, which cannot be read: {error.strerror}.") from None
        if len(data) > _MOST_BYTES:
            raise InputError(f"--config names {self._path}, which is larger than the limit of {_MOST_BYTES:,} bytes.")
        return data

    def _section(self, node: yaml.Node, is_model: bool) -> Section:
        section: Section = {}
        for key, value in self._pairs(node):
            flag, place = _as_flag(key), self._place(key.start_mark)
            if flag == "--models" and not is_model:
                if not isinstance(value, yaml.SequenceNode) or not value.value:
                    raise InputError(f"{place}: models must be a list, with a line `- model: NAME` for each.")
                self.models = [self._model(entry) for entry in value.value]
                continue
            if isinstance(value, yaml.MappingNode):
                self._pairs(value)  # for its refusal
            with at(place):
                for name, given in self._parse(flag, value).items():
                    if is_model and name not in self._model_keys:
                        raise InputError(f"{key.value} is the server's, not one model's. Move it out of the list.")
                    section[name] = Setting(_joined(flag, section.get(name), given.value), place)
        return section

    def _model(self, entry: yaml.Node) -> Section:
        place = self._place(entry.start_mark)
        if isinstance(entry, yaml.ScalarNode) and entry.value:
            return {"model": Setting(entry.value, place)}
        if "model" not in (section := self._section(entry, is_model=True)):
            raise InputError(f"{place}: This entry of models has no `model: NAME`.")
        return section

    def _pairs(self, node: yaml.Node) -> list[tuple[yaml.Node, yaml.Node]]:
        """With those that `<<` merges in. YAML's libraries would keep the last of two equal keys, in silence."""
        if not isinstance(node, yaml.MappingNode):
            raise InputError(f"{self._place(node.start_mark)}: Expected lines of the form `key: value`.")
        own = [_as_flag(key) for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if own[index] in own[:index]:
                raise InputError(f"{self._place(key.start_mark)}: {key.value} is given twice. Keep one.")
        self._loader.flatten_mapping(node)
        node.value = list({_as_flag(key): (key, value) for key, value in node.value}.values())
        return node.value

    def _parse(self, flag: str, node: yaml.Node) -> Section:
        known = [*self._flags, *VLLM_FLAGS, "--model", "--models"]
        refuse_unknown([name := flag[2:].partition(".")[0]], [each[2:] for each in known], "setting")
        if name == "models":
            raise InputError("models belongs at the top of the file. Indent it less.")
        return typed_settings(self._command.make_context("serve", self._words(flag, node)))

    def _words(self, flag: str, node: yaml.Node) -> list[str]:
        option = self._flags.get(flag)
        if getattr(option, "is_flag", False) or (flag in VLLM_FLAGS and VLLM_FLAGS[flag].kind is bool):
            if node.tag != _TAG + "bool":
                raise InputError(f"{flag[2:]} must be true or false.")
            opposite = flag.replace("--no-", "--") if flag.startswith("--no-") else f"--no-{flag[2:]}"
            if self._loader.construct_object(node):
                return [flag]
            return [opposite] if opposite in self._flags or not option else []
        if flag == "--hf-token" and node.tag == _TAG + "bool":
            return [flag]
        entries = node.value if getattr(option, "multiple", False) and isinstance(node, yaml.SequenceNode) else [node]
        if not entries:
            raise InputError(f"{flag[2:]} is an empty list. Give it a value, or remove the line.")
        return [f"{flag}={self._spelled(flag, entry)}" for entry in entries]

    def _spelled(self, flag: str, node: yaml.Node) -> str:
        """A scalar stays as it was written, so that the name 3.10 or the key 0123 is not taken for a number."""
        if node.tag == _TAG + "null":
            raise InputError(f"{flag[2:]} has no value. Give it one, or remove the line.")
        option = self._flags.get(flag)
        if isinstance(node, yaml.ScalarNode):
            if _VARIABLE.fullmatch(node.value) or not node.tag.startswith(_TAG):  # or `${KEY}` would be the API key
                raise InputError(
                    f"{flag[2:]} has a variable or a tag, which this file does not expand. Write the value itself, "
                    "in quotes if it begins with `!`, or type the flag."
                )
            is_file = flag == "--chat-template" or (option and option.metavar == "FILE")
            return os.path.expanduser(node.value) if is_file else str(node.value)
        is_adapter = flag == "--lora-modules" and isinstance(node, yaml.MappingNode)
        if flag == "--model" or (option and option.metavar != "JSON" and not is_adapter):
            raise InputError(f"{flag[2:]} must be a word or a number, not a list or an object.")
        try:
            return json.dumps(self._loader.construct_document(node), default=str)
        except (ValueError, TypeError) as error:
            raise InputError(f"{flag[2:]} cannot be read: {error}.") from None

    def _place(self, mark: Any) -> str:
        return f"{self._path}, line {mark.line + 1}"


def _as_flag(key: yaml.Node) -> str:
    name, dot, inner = str(key.value).removeprefix("--").partition(".")
    return f"--{name.replace('_', '-')}{dot}{inner}"


def _joined(flag: str, earlier: Setting | None, value: Any) -> Any:
    """Several keys can add to one object, as `spec-model` and `speculative-config.method` do."""
    if earlier is None:
        return value
    if isinstance(value, str) and value.startswith("{"):
        first, second = json_object(flag, earlier.value), json_object(flag, value)
        if first.keys().isdisjoint(second):
            return json.dumps(first | second)
    raise InputError(f"{flag[2:]} sets what an earlier line has set. Keep one.")
