"""The parts, in the order in which they run."""

from benchmarks.parts import (
    batches,
    drafters,
    earlier_answers,
    headline,
    host_time,
    least,
    passes,
    quantized,
    qwen4,
    restart,
    sampled,
    start,
)

PARTS = [
    module.PART
    for module in (
        *(headline, sampled, least, drafters, batches, earlier_answers),
        *(quantized, passes, qwen4, host_time, start, restart),
    )
]
