"""Reads a config's `quantization_config`, and refuses what we cannot unpack. It needs no weights and no torch."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from forerun.checkpoints.names import short_name
from forerun.checkpoints.source import CONFIG, MODELOPT_CONFIG, Source
from forerun.config.model_fields import Fields, read_json
from forerun.errors import ModelError

_LEAST_GROUP = 32
_EVERY_MODULE = ".*"
_OTHER_METHODS = {"fbgemm_fp8": "FBGEMM's FP8", "mlx": "MLX", "": "an unnamed method"}


@dataclass(frozen=True)
class Packing:
    """How one module's matrix is stored."""

    kind: Literal["awq", "gptq", "gptq_v2", "packed", "int8", "fp8", "mxfp4"]
    bits: Literal[4, 8]
    group: int
    """The inputs that share a scale; 0 for all."""
    rows: int = 1
    """The outputs that share a scale; 0 for all."""
    symmetric: bool = True
    scattered: bool = False
    """A group's inputs may lie anywhere in the row."""


class _Rule(NamedTuple):
    modules: re.Pattern[str]
    packing: Packing | None


@dataclass(frozen=True)
class Scheme:
    rules: tuple[_Rule, ...]
    """The first that matches a module holds."""

    def expected(self, module: str) -> Packing | None:
        """None if the config leaves the module in floats."""
        return next(self._matching(module), None)

    def packing(self, module: str) -> Packing | None:
        """For a module that turns out to be quantized. Writers are loose in their lists of those that are not."""
        return next(filter(None, self._matching(module)), None)

    def _matching(self, module: str) -> Iterator[Packing | None]:
        names = module, short_name(module)
        return (rule.packing for rule in self.rules if any(map(rule.modules.match, names)))


def read_scheme(values: dict[str, Any], source: Source) -> Scheme | None:
    """None for a model that is not quantized. `values` are those of its config."""
    config, key = Fields(values, f"the {CONFIG} of {source.name}"), "quantization_config"
    settings = (config if config.get(key) else config.section("text_config")).section(key)
    if config.get("quantization"):
        method = "mlx"
    elif settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        method = "bitsandbytes"
    elif settings.get("quant_method") in (None, "modelopt") and (algorithm := _modelopt_algorithm(source)):
        raise _unreadable(source, f"NVIDIA's ModelOpt ({algorithm}, by its {MODELOPT_CONFIG})")
    elif settings.values:
        method = str(settings.get("quant_method", "")).lower()
    else:
        return None
    if method not in _METHODS:
        raise _unreadable(source, _OTHER_METHODS.get(method, repr(method)))
    try:
        return Scheme(tuple(_Rule(re.compile(modules), packing) for modules, packing in _METHODS[method](settings)))
    except re.error as error:
        raise ModelError(f"{settings.origin} has a bad pattern, {error.pattern!r}: {error}. Mend the file.") from error


def _modelopt_algorithm(source: Source) -> object:
    """NVIDIA's exporter names it in a file of its own, and may leave no sign in the config."""
    path = source.folder / MODELOPT_CONFIG
    if not path.is_file():
        return None
    fields = Fields(read_json(path), str(path))
    settings = fields.section("quantization") if fields.get("quantization") else fields
    return settings.get("quant_algo") or settings.get("kv_cache_quant_algo")


def _unreadable(source: Source, method: str) -> ModelError:
    return ModelError(
        f"{source.name} is quantized with {method}, which Forerun cannot read. Use a GGUF, AWQ or GPTQ version, "
        "or the 16-bit model that it was made from, with quantization 'int8' or 'int4'."
    )


_Rules = Iterator[tuple[str, Packing | None]]


def _awq(settings: Fields) -> _Rules:
    for key in ("version", "format", "checkpoint_format"):
        settings.allow_only(key, ["gemm", "GEMM"])
    for key in ("bits", "w_bit"):
        settings.allow_only(key, [4])
    settings.allow_only("zero_point", [True])
    yield from _left_alone(settings)
    yield _EVERY_MODULE, Packing("awq", 4, _group(settings, "group_size", 128), symmetric=False)


def _gptq(settings: Fields) -> _Rules:
    overrides = settings.section("dynamic")
    for pattern in overrides.values:
        if pattern.startswith("-:"):
            yield pattern[2:], None
        else:
            own = overrides.section(pattern)
            yield pattern.removeprefix("+:"), _gptq_packing(replace(own, values=settings.values | own.values))
    yield _EVERY_MODULE, _gptq_packing(settings)


def _gptq_packing(settings: Fields) -> Packing:
    for key in ("checkpoint_format", "format"):
        settings.allow_only(key, ["gptq", "gptq_v2"])
    settings.allow_only("is_marlin_format", [False])
    settings.allow_only("pack_dtype", ["int32"])
    for key in ("adapter", "rotation"):
        settings.allow_only(key, [None])
    return Packing(
        settings.get("checkpoint_format", settings.get("format", "gptq")),
        _bits(settings, "bits"),
        _group(settings, "group_size", 128),
        symmetric=settings.flag("sym", True),
        scattered=settings.flag("desc_act"),
    )


def _fp8(settings: Fields) -> _Rules:
    settings.allow_only("fmt", ["e4m3"])
    settings.allow_only("scale_fmt", ["float"])
    settings.allow_only("expert_dtype", ["fp8"])
    rows, group = _tile(settings, "weight_block_size") if settings.get("weight_block_size") else (0, 0)
    yield from _left_alone(settings)
    yield _EVERY_MODULE, Packing("fp8", 8, group, rows)


def _mxfp4(_: Fields) -> _Rules:
    yield r".*\.experts\.", Packing("mxfp4", 4, 32)


def _compressed_tensors(settings: Fields) -> _Rules:
    settings.allow_only("transform_config", [{}])
    settings.allow_only("moe_sparsity_config", [{}])
    settings.section("sparsity_config").allow_only("format", ["dense"])
    yield from ((_target(name), None) for name in _names(settings, "ignore"))
    groups = settings.section("config_groups")
    rules = []
    for group in map(groups.section, groups.values):
        if group.get("weights"):
            packing = _compressed_packing(group if group.get("format") else settings, group.section("weights"))
            targets = _names(group, "targets")
            if any(re.fullmatch(r"[A-Z]\w*", target) and target != "Linear" for target in targets):
                group.allow_only("targets", [["Linear"]])
            rules += [(target, packing) for target in targets]
    # A module's own name counts before a pattern, and that before its class.
    rules.sort(key=lambda rule: (rule[0] == "Linear", rule[0].startswith("re:"), rule[0]))
    yield from ((_target(target), packing) for target, packing in rules)


def _compressed_packing(holder: Fields, weights: Fields) -> Packing:
    """`holder` has the name of the format."""
    formats = ["pack-quantized", "int-quantized", "float-quantized", "naive-quantized"]
    if holder.get("format") is None:
        raise holder.invalid("format", f"one of {', '.join(formats)}")
    holder.allow_only("format", formats)
    is_packed = holder.get("format") == "pack-quantized"
    weights.allow_only("type", ["int"] if is_packed else ["int", "float"])
    weights.allow_only("num_bits", [4, 8] if is_packed else [8])
    weights.allow_only("strategy", ["tensor", "channel", "group", "block"])
    weights.allow_only("dynamic", [False])
    is_float = weights.get("type") == "float"
    weights.allow_only("symmetric", [True] if is_float else [True, False])
    group = _group(weights, "group_size", -1)
    match weights.get("strategy", "tensor" if weights.get("group_size") is None else "group"):
        case "block":
            rows, group = _tile(weights, "block_structure")
        case "tensor":
            rows, group = 0, 0
        case "channel":
            rows, group = 1, 0
        case _:
            rows = 1
    if is_packed and rows != 1:
        weights.allow_only("symmetric", [True])
    return Packing(
        "packed" if is_packed else "fp8" if is_float else "int8",
        _bits(weights, "num_bits", 8),
        group,
        rows,
        weights.flag("symmetric", True),
        scattered=weights.get("actorder") in (True, "group", "dynamic"),
    )


def _target(target: str) -> str:
    if target.startswith("re:"):
        return target[3:]
    return _EVERY_MODULE if target == "Linear" else re.escape(short_name(target)) + "$"


def _left_alone(settings: Fields) -> _Rules:
    for name in _names(settings, "modules_to_not_convert") + _names(settings, "ignored_layers"):
        yield rf"(.*\.)?{re.escape(short_name(name))}(\.|$)", None


def _names(settings: Fields, key: str) -> list[str]:
    names = settings.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise settings.invalid(key, "a list of names")
    return names


def _bits(settings: Fields, key: str, default: int | None = None) -> Literal[4, 8]:
    settings.allow_only(key, [4, 8])
    return 4 if settings.integer(key, default) == 4 else 8


def _group(settings: Fields, key: str, default: int) -> int:
    group = max(settings.integer(key, default, least=-1), 0)
    if group % _LEAST_GROUP:
        raise _too_fine(settings, key)
    return group


def _tile(settings: Fields, key: str) -> tuple[int, int]:
    sizes = settings.integers(key, [])
    if len(sizes) != 2 or min(sizes) < 1:
        raise settings.invalid(key, "a number of rows and one of columns")
    if sizes[1] % _LEAST_GROUP:
        raise _too_fine(settings, key)
    return sizes[0], sizes[1]


def _too_fine(settings: Fields, key: str) -> ModelError:
    return ModelError(
        f"{settings.origin} sets {key} to {settings.get(key)}, but Forerun needs a multiple of {_LEAST_GROUP} inputs "
        "for each scale. Choose another quantization of the model."
    )


_METHODS: dict[str, Callable[[Fields], _Rules]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
}
