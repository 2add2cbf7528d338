"""Writes `recorded.safetensors`: a matrix in each format, and the values that the format's own library reads from it.

Usage: python -m tests.checkpoints.quantized.record GPTQMODEL_SOURCE    with compressed-tensors installed
The libraries are given the scales in float32, so that they do not round their products.
"""

import ast
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import torch
from safetensors.torch import save_file

RECORDED = Path(__file__).with_name("recorded.safetensors")
SIZE = 64


def _gptq(**settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False} | settings


def _compressed(form, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": group}}


_GROUPS = {"strategy": "group", "group_size": 32}
CONFIGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True},
    "gptq": _gptq(sym=True),
    "gptq-scattered": _gptq(desc_act=True),
    "gptq-8": _gptq(bits=8, group_size=-1),
    "gptq-v2": _gptq(checkpoint_format="gptq_v2"),
    "packed": _compressed("pack-quantized", num_bits=4, **_GROUPS),
    "packed-asymmetric": _compressed("pack-quantized", num_bits=4, symmetric=False, **_GROUPS),
    "packed-8": _compressed("pack-quantized", num_bits=8, strategy="channel"),
    "int8": _compressed("int-quantized", num_bits=8, strategy="channel", symmetric=False),
    "float8": _compressed("float-quantized", num_bits=8, type="float", strategy="tensor"),
    "float8-block": _compressed("float-quantized", type="float", strategy="block", block_structure=[16, 32]),
    "fp8": {"quant_method": "fp8", "weight_block_size": [16, 32]},
}
"""Each has the tensors `NAME/...` of one module, and `NAME` itself holds the values."""


def _words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def _scales(size, *shape):
    return (size * (0.5 + torch.rand(shape))).half()


def _record_awq(config):
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

    tensors = {"qweight": _words(SIZE, SIZE // 8), "qzeros": _words(2, SIZE // 8), "scales": _scales(0.02, 2, SIZE)}
    converted = AutoAWQConverter.from_autoawq_config(config).process({f"m.{k}": v for k, v in tensors.items()})
    return tensors, _decompress(CONFIGS["packed-asymmetric"], {name[2:]: each for name, each in converted.items()})


def _compressor(config):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    scheme = QuantizationScheme(**config["config_groups"]["group_0"])
    return BaseCompressor.get_value_from_registry(config["format"]), scheme


def _decompress(config, tensors):
    compressor, scheme = _compressor(config)
    return compressor.decompress(tensors | {"weight_scale": tensors["weight_scale"].float()}, scheme)["weight"]


def _record_compressed(config):
    compressor, scheme = _compressor(config)
    weights = scheme.weights
    shape = {"tensor": (1,), "channel": (SIZE, 1), "group": (SIZE, 2), "block": (4, 2)}[weights.strategy]
    reach = 2 ** (weights.num_bits - 1)
    tensors = {"weight": torch.randn(SIZE, SIZE) / 8, "weight_scale": _scales(0.25 / reach, *shape).bfloat16()}
    if not weights.symmetric:
        tensors["weight_zero_point"] = torch.randint(-reach // 2, reach // 2, shape, dtype=torch.int8)
    tensors = compressor.compress(tensors, scheme)
    return tensors, _decompress(config, tensors)


def _record_gptq(config, source):
    """gptqmodel has many dependencies, so its functions are taken out of its source and run by themselves."""
    names = {"t": torch, "torch": torch, "log": Mock(), "nn": torch.nn, "BaseQuantLinear": SimpleNamespace}
    names["_torch_right_shift"] = torch.bitwise_right_shift
    wanted = "dequantize_weight _dequantize_from_codes _init_wf_unsqueeze_buffers convert_gptq_v1_to_v2_format_module"
    for file in ("nn_modules/qlinear/__init__.py", "utils/model.py"):
        for node in ast.walk(ast.parse((source / "gptqmodel" / file).read_text())):
            if isinstance(node, ast.FunctionDef) and node.name in wanted.split():
                exec(compile(ast.Module([node], []), file, "exec"), names)
    bits, groups = config["bits"], 1 if config["group_size"] < 0 else 2
    owners = (torch.randperm(SIZE) if config.get("desc_act") else torch.arange(SIZE)) * groups // SIZE
    zeros = _words(groups, SIZE * bits // 32)
    tensors = {
        "qweight": _words(SIZE * bits // 32, SIZE),
        "qzeros": torch.full_like(zeros, 0x77777777) if config["sym"] else zeros,
        "scales": _scales(0.3 / 2**bits, groups, SIZE),
        "g_idx": owners.int(),
    }
    module = SimpleNamespace(**{name: tensor.clone() for name, tensor in tensors.items()}, qzero_format=Mock())
    vars(module).update(scales=module.scales.float(), bits=bits, maxq=2**bits - 1, pack_factor=32 // bits)
    vars(module).update(in_features=SIZE, planar=False, enable_wf_unsqueeze=True, pack_dtype_bits=32, _buffers={})
    module.dequant_dtype, module._wf_device = torch.int16, lambda: "cpu"
    module.register_buffer = lambda name, tensor, persistent: setattr(module, name, tensor)
    for method in ("_dequantize_from_codes", "_init_wf_unsqueeze_buffers"):
        setattr(module, method, names[method].__get__(module))
    if "checkpoint_format" not in config:
        names["convert_gptq_v1_to_v2_format_module"](module, bits, torch.int32)
    return tensors, names["dequantize_weight"](module).T


def _record_fp8(_):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    weight, scales = (50 * torch.randn(SIZE, SIZE)).to(torch.float8_e4m3fn), 0.002 * (0.5 + torch.rand(4, 2))
    tensors = {"weight": weight, "weight_scale_inv": scales}
    return tensors, Fp8Dequantize(None).convert(tensors)["weight"]


def main(source):
    torch.manual_seed(0)
    recorders = {"awq": _record_awq, "compressed-tensors": _record_compressed, "fp8": _record_fp8}
    recorders["gptq"] = lambda config: _record_gptq(config, source)
    recorded = {}
    for name, config in CONFIGS.items():
        tensors, values = recorders[config["quant_method"]](config)
        assert values.dtype == torch.float32
        recorded |= {name: values} | {f"{name}/{key}": tensor for key, tensor in tensors.items()}
    save_file({name: tensor.contiguous() for name, tensor in recorded.items()}, RECORDED)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
