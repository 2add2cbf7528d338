"""The text side of Qwen3-VL, which is Qwen3 with other defaults."""

from typing import Any, ClassVar

from forerun.families.gguf import Gguf
from forerun.families.qwen3 import Qwen3


class Qwen3Vl(Qwen3):
    architectures = ("Qwen3VLForConditionalGeneration",)
    defaults: ClassVar[dict[str, Any]] = Qwen3.defaults | {"max_position_embeddings": 128_000, "rope_theta": 5e5}
    gguf = Gguf(("qwen3vl",))
