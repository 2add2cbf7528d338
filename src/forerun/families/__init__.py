"""The model families, by the `model_type` of their configs."""

from dataclasses import replace

from forerun.config.model_fields import Fields
from forerun.errors import ModelError
from forerun.families.base import Family
from forerun.families.gemma3 import Gemma3
from forerun.families.gemma4 import Gemma4
from forerun.families.glm4_moe import Glm4Moe
from forerun.families.gpt2 import Gpt2
from forerun.families.gpt_oss import GptOss
from forerun.families.granite import Granite
from forerun.families.granitemoe import GraniteMoe
from forerun.families.granitemoehybrid import GraniteMoeHybrid
from forerun.families.lfm2 import Lfm2
from forerun.families.lfm2_moe import Lfm2Moe
from forerun.families.lfm3 import Lfm3
from forerun.families.llama import Llama
from forerun.families.ministral3 import Ministral3
from forerun.families.mistral import Mistral
from forerun.families.mixtral import Mixtral
from forerun.families.nemotron_h import NemotronH
from forerun.families.olmo2 import Olmo2
from forerun.families.olmo3 import Olmo3
from forerun.families.phi3 import Phi3
from forerun.families.qwen2 import Qwen2
from forerun.families.qwen3 import Qwen3
from forerun.families.qwen3_5 import Qwen35
from forerun.families.qwen3_5_moe import Qwen35Moe
from forerun.families.qwen3_moe import Qwen3Moe
from forerun.families.qwen3_next import Qwen3Next
from forerun.families.qwen3_vl import Qwen3Vl
from forerun.families.qwen3_vl_moe import Qwen3VlMoe
from forerun.families.qwen4 import Qwen4
from forerun.families.qwen4_moe import Qwen4Exp, Qwen4Moe
from forerun.families.smollm3 import SmolLm3

__all__ = ["FAMILIES", "Family", "read_family"]

FAMILIES: dict[str, type[Family]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "glm4_moe": Glm4Moe,
    "gpt2": Gpt2,
    "gpt_oss": GptOss,
    "granite": Granite,
    "granitemoe": GraniteMoe,
    "granitemoehybrid": GraniteMoeHybrid,
    "lfm2": Lfm2,
    "lfm2_moe": Lfm2Moe,
    "lfm3": Lfm3,
    "llama": Llama,
    "ministral3": Ministral3,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "nemotron_h": NemotronH,
    "olmo2": Olmo2,
    "olmo3": Olmo3,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen3Next,
    "qwen3_vl": Qwen3Vl,
    "qwen3_vl_moe": Qwen3VlMoe,
    "qwen4": Qwen4,
    "qwen4_exp": Qwen4Exp,
    "qwen4_moe": Qwen4Moe,
    "smollm3": SmolLm3,
}
_OTHER_TYPES = {
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified": "gemma4",
    "gemma4_unified_text": "gemma4",
    "lfm2_vl": "lfm2",
    "lfm3_vl": "lfm3",
    "ministral": "mistral",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "qwen3_5_text": "qwen3_5",
    "qwen3_vl_moe_text": "qwen3_vl_moe",
    "qwen3_vl_text": "qwen3_vl",
    "qwen4_exp_text": "qwen4_exp",
    "qwen4_moe_text": "qwen4_moe",
    "qwen4_text": "qwen4",
}
"""Where a family has several types, such as a text-only one and a multimodal one, those that are not its name."""


def read_family(model: str, config: Fields) -> Family:
    """Refuses a config that we cannot run."""
    model_type = config.get("model_type")
    if model_type == "mistral3":  # it wraps several families
        model_type = config.section("text_config").get("model_type", "mistral")
    if not isinstance(model_type, str):
        raise config.invalid("model_type", "the name of a family")
    name = _OTHER_TYPES.get(model_type, model_type)
    if name not in FAMILIES:
        raise ModelError(
            f"{model} has the architecture {model_type!r}, which Forerun does not implement. "
            f"Choose a model of one of these families: {', '.join(FAMILIES)}."
        )
    family = FAMILIES[name]
    config.allow_only("architectures", [[], *([architecture] for architecture in family.architectures)])
    if config.get("text_config") is not None:
        config = _text_side(config)
        config.allow_only("model_type", [name, *(other for other in _OTHER_TYPES if _OTHER_TYPES[other] == name)])
    return family(name, config)


def _text_side(config: Fields) -> Fields:
    """A multimodal config's `text_config`, with the fields that may stand outside it."""
    text = config.section("text_config")
    outer = {key: config.get(key) for key in ("dtype", "torch_dtype", "tie_word_embeddings")}
    # A tie that either level claims is checked against the tensors.
    taken = {key: value for key, value in outer.items() if value is not None and not text.get(key)}
    return replace(text, values=text.values | taken)
