"""OLMo 3: OLMo 2 in which three layers of four slide, and only the others stretch their rotary positions."""

from typing import Any, ClassVar

from forerun.config.model_fields import Fields
from forerun.families.gguf import SLIDING_ROPE, Blob, Gguf, Key, LayerTypes
from forerun.families.layer_types import periodic_types
from forerun.families.olmo2 import Olmo2
from forerun.families.rotary import of_layer_type
from forerun.ops.recording import Rotary


class Olmo3(Olmo2):
    architectures = ("Olmo3ForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = Olmo2.defaults | {"rope_theta": 5e5, "sliding_window": 4096}
    gguf = Gguf(
        ("olmo2",),
        {"layer_types": LayerTypes(period=4), "rope_parameters": SLIDING_ROPE},
        assumed={"rope.freq_base_swa": Key("rope.freq_base")},
        marked_by="attention.sliding_window",
        ollama=Blob("olmo3", keys={"rope.scaling.attn_factor": "rope.scaling.yarn_attn_factor"}),
    )

    def read_layer_types(self, config: Fields) -> list[str]:
        return periodic_types(config, self.layers, 4)

    def read_rotary(self, config: Fields, index: int) -> Rotary | None:
        theta = config.section("rope_parameters").number("rope_theta", config.number("rope_theta"))
        return super().read_rotary(of_layer_type(config, self.layer_types[index], sliding_theta=theta), index)
