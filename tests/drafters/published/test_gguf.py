"""Drafters in the files of llama.cpp's converter, and beside their models in a repository."""

import copy

import gguf
import pytest
import torch
from safetensors.torch import load_file

from forerun import LLM
from forerun.checkpoints.gguf.files import find_named
from forerun.checkpoints.source import USUAL_HUB
from forerun.errors import ModelError
from tests.drafters.published.convert import ARCHITECTURES, FOLDER, rounded_case
from tests.drafters.published.probe import draft_logits
from tests.drafters.published.test_loading import choose, edit


def with_drafter(case, path):
    changed = copy.copy(case)
    changed.drafter = path
    return changed


def rewritten(name, path, keys=None, change=lambda tensors: tensors):
    """A copy of a converted file. `change` gets each tensor's data and type by its name."""
    reader = gguf.GGUFReader(FOLDER / f"{name}.gguf")
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"))
    for key, value in (values | (keys or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, (data, kind) in change({each.name: (each.data, each.tensor_type) for each in reader.tensors}).items():
        writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_converted_drafter_gives_the_logits_of_the_same_weights_in_safetensors(tmp_path, name):
    case = rounded_case(tmp_path, name)
    expected = draft_logits(case, dtype="float32")
    stored = load_file(case.target / "model.safetensors")
    edit(case.target, tensors={key: None for key in stored if key.startswith("mtp.")})
    logits = draft_logits(with_drafter(case, FOLDER / f"{name}.gguf"), dtype="float32")
    torch.testing.assert_close(logits, expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize("name", ["eagle3-original", "dspark-speculators"])
def test_quantized_drafter_stays_close(cases, tmp_path, name):
    def quantized(data, kind):
        eight = gguf.GGMLQuantizationType.Q8_0
        return (gguf.quantize(data, eight), eight) if data.ndim == 2 and data.shape[1] % 32 == 0 else (data, kind)

    path = rewritten(name, tmp_path / "q8.gguf", change=lambda old: {key: quantized(*old[key]) for key in old})
    assert choose(cases(name).target, speculative_model=str(path)).formats
    logits, expected = draft_logits(with_drafter(cases(name), path)), cases(name).logits
    assert (logits - expected)[expected.isfinite()].abs().mean() < 0.05 * expected[expected.isfinite()].std()


@pytest.mark.parametrize(
    ("name", "keys", "added", "message"),
    [
        ("dflash-sliding", {"dflash.attention.value_scale": 0.5}, {}, "attention.value_scale to 0.5"),
        ("dflash-sliding", {"dflash.hidden_activation": "gelu"}, {}, 'hidden_activation to "gelu"'),
        ("dflash-sliding", {"dflash.target_layers": [2, 30]}, {}, "made for another model"),
        ("dflash-sliding", {"dflash.target_layers": None}, {}, "target_layers .* is missing"),
        ("dflash-sliding", {"tokenizer.ggml.mask_token_id": None}, {}, "mask_token_id .* is missing"),
        ("dflash-sliding", {}, {"blk.0.attn_sinks.weight": "output_norm.weight"}, "holds the tensor blk.0.attn_sinks"),
        ("eagle3-original", {}, {"d2t": "output_norm.weight"}, "d2t .* holds F32, and no whole numbers"),
    ],
)
def test_drafter_that_cannot_serve_is_refused_with_the_cause(cases, tmp_path, name, keys, added, message):
    path = rewritten(name, tmp_path / "bad.gguf", keys, lambda old: old | {key: old[added[key]] for key in added})
    with pytest.raises(ModelError, match=message):
        choose(cases(name).target, speculative_model=str(path))


@pytest.mark.parametrize("name", ["eagle3-original", "dflash2-original", "assistant"])
def test_drafter_that_is_given_as_the_model_is_called_one(name):
    with pytest.raises(ModelError, match=r"is a drafter.*as speculative_model"):
        LLM(FOLDER / f"{name}.gguf")


@pytest.mark.parametrize(
    "drafter",
    ["dflash-Q4_K_M", "eagle3-Q4_K_M", "dspark-Q4_K_M", "mtp-Q4_K_M", "MTP/m-Q4_K_M", "M-DFlash2-Q4_K_M"],
)
def test_drafter_beside_a_model_is_chosen_only_by_its_own_name(tmp_path, drafter):
    """Of two files with one label, the shorter name would win."""

    def chosen(label):
        return find_named(f"{tmp_path}:{label}", None, None, USUAL_HUB)[1]

    (tmp_path / drafter).parent.mkdir(exist_ok=True)
    (tmp_path / f"{drafter}.gguf").touch()
    assert chosen("Q4_K_M") == chosen("latest") == (f"{drafter}.gguf",)
    (tmp_path / "Model-27B-MTP-Instruct-Q8_0.gguf").touch()
    assert chosen("latest") == ("Model-27B-MTP-Instruct-Q8_0.gguf",)
    with pytest.raises(ModelError, match="no GGUF file with the label Q4_K_M"):
        chosen("Q4_K_M")
    (tmp_path / "Model-27B-MTP-Instruct-Q4_K_M.gguf").touch()
    assert chosen("Q4_K_M") == ("Model-27B-MTP-Instruct-Q4_K_M.gguf",)
    assert chosen(drafter) == (f"{drafter}.gguf",)
