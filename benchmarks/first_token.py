"""What the part `start` times. It stands apart so that a new process imports no more than a user's program would."""

import time
from typing import Any

from forerun import LLM, SamplingParams

_MESSAGES = [{"role": "user", "content": "Explain in a few sentences how a bicycle's gears work."}]


def first_token(arguments: dict[str, Any], launched: float) -> dict[str, float]:
    with LLM(**arguments) as llm:
        llm.chat(_MESSAGES, SamplingParams(temperature=0, max_tokens=1))
        seconds = time.time() - launched
    from forerun.bench.memory import own_peak_memory

    return {"seconds": seconds, "peak_mb": own_peak_memory() / 1e6}
