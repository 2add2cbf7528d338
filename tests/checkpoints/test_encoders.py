import json

import pytest
import torch
from safetensors.torch import save_file

from forerun.checkpoints.encoders import encoder_kind, fetch_encoder
from forerun.config import EngineConfig
from forerun.errors import ModelError

TRANSFORMER = {"path": "", "type": "sentence_transformers.models.Transformer"}
DENSE = {"path": "2_Dense", "type": "sentence_transformers.base.modules.dense.Dense"}
FILES = {
    "modules.json": [TRANSFORMER, DENSE],
    "config.json": {"architectures": ["BertModel"]},
    "model.safetensors": torch.zeros(3, 4),
    "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
    "2_Dense/model.safetensors": torch.zeros(5),
}


def encoder(folder, changes):
    (folder / "2_Dense").mkdir()
    for name, content in (FILES | changes).items():
        if isinstance(content, torch.Tensor):
            save_file({"weight": content}, folder / name)
        elif content is not None:
            (folder / name).write_text(json.dumps(content))
    return EngineConfig(model=str(folder))


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({}, "embed"),
        ({"config.json": {"architectures": ["Qwen3ForCausalLM"]}}, "embed"),
        ({"config_sentence_transformers.json": {"model_type": "CrossEncoder"}}, "rerank"),
        ({"modules.json": None, "config.json": {"architectures": ["BertForSequenceClassification"]}}, "rerank"),
        ({"modules.json": None}, None),  # Nothing says how it pools.
        ({"modules.json": None, "config.json": {"architectures": ["LlamaForCausalLM"]}}, None),
    ],
)
def test_small_files_tell_the_kind(tmp_path, changes, kind):
    assert encoder_kind(encoder(tmp_path, changes)) == kind


@pytest.mark.parametrize("name", ["owner/name:Q4_K_M", "hf.co/owner/name:latest", "lost.gguf", "ollama:name:1b"])
def test_the_name_of_a_gguf_file_is_not_looked_up(name, monkeypatch):
    monkeypatch.setattr("forerun.checkpoints.source.Source.find", None)
    assert encoder_kind(EngineConfig(model=name)) is None


def test_the_parameters_of_all_modules_count_and_an_unused_pickle_does_no_harm(tmp_path):
    assert fetch_encoder(encoder(tmp_path, {"pytorch_model.bin": "never read"})).parameters == 17


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.safetensors": None, "pytorch_model.bin": ""}, "never loads a pickle"),
        ({"2_Dense/model.safetensors": None, "2_Dense/pytorch_model.bin": ""}, "2_Dense has no model.safetensors"),
        (
            {"model.safetensors": None, "model.safetensors.index.json": {"weight_map": {"a": "a.bin"}}, "a.bin": ""},
            "never loads a pickle",
        ),
        ({"model.safetensors": "cut short"}, "damaged"),
        ({"modules.json": []}, "damaged"),
        ({"modules.json": [{"path": "", "type": "custom_st.Transformer"}]}, "custom_st.Transformer"),
        ({"modules.json": [TRANSFORMER, DENSE | {"type": "sentence_transformers.models.Router"}]}, "Router"),
        ({"modules.json": [TRANSFORMER, DENSE | {"path": "../other"}]}, "not one of its folders"),
        ({"2_Dense/config.json": {"activation_function": "torch.hub.get_dir"}}, "activation_function"),
        ({"config.json": {"sentence_transformers": {"activation_fn": "torch.seed"}}}, "activation_fn"),
        ({"config.json": {"auto_map": {"AutoModel": "own.Model"}}}, "auto_map"),
        ({"config.json": {"_attn_implementation_internal": "owner/kernel"}}, "_attn_implementation"),
        ({"config.json": {"transformers_weights": "adapter_model.bin"}}, "transformers_weights"),
        ({"sentence_bert_config.json": {"model_args": {"variant": "other"}}}, "model_args.variant"),
        ({"sentence_bert_config.json": {"tokenizer_name_or_path": "owner/other"}}, "tokenizer_name_or_path"),
        ({"config.json": {"configuration_files": ["config.1.json"]}}, "configuration_files"),
        ({"adapter_config.json": {}}, "adapter"),
    ],
)
def test_what_would_run_code_or_read_a_pickle_is_refused(tmp_path, changes, cause):
    with pytest.raises(ModelError, match=cause):
        fetch_encoder(encoder(tmp_path, changes))
