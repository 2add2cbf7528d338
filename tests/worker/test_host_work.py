"""What a step asks of the host when its logits lie on a device."""

from collections import Counter

import pytest
import torch

from forerun import LLM, SamplingParams
from forerun.runtime.runner import Runner
from forerun.sampling.logits_processors import LogitsProcessors
from forerun.worker import Worker

pytestmark = pytest.mark.triton
READS = ("cpu", "item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__")
PARAMS = SamplingParams(
    top_p=0.9,
    repetition_penalty=1.1,
    frequency_penalty=0.1,
    logit_bias={40: 1},
    json_schema={"type": "string", "minLength": 200},
    seed=1,
    max_tokens=6,
    min_tokens=6,
)


@pytest.fixture
def steps(triton_ops, monkeypatch):
    """For each step: its passes, its reads of the device, and the operations and kernels launched on logits."""
    from forerun.ops.cuda.backend import CudaOps
    from forerun.ops.cuda.sample import _sample

    counts, run, step, launch, apply = [], Runner.run, Worker._step, type(_sample).run, LogitsProcessors.apply
    local = torch._C.DisableTorchFunctionSubclass

    class Remote(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            if getattr(function, "__name__", "") in READS:
                counts[-1]["copies"] += 1
                with local():
                    return function(arguments[0].as_subclass(torch.Tensor))
            return super().__torch_function__(function, types, arguments, options)

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            counts[-1]["operations"] += 1
            return function(*arguments, **(options or {}))

    def run_remotely(*given):
        scores = run(*given)
        counts[-1]["passes"] += 1
        return scores._replace(logits=scores.logits.as_subclass(Remote))

    def count_step(worker, chunks):
        counts.append(Counter())
        result = step(worker, chunks)
        counts[-1]["guesses"] = sum(len(each.guesses) for each in result.sequences)
        return result

    def count_launch(kernel, *arguments, **options):
        counts[-1]["kernels"] += 1
        with local():
            return launch(kernel, *arguments, **options)

    def count_operations(processors, logits):
        with Counting():
            apply(processors, logits)

    def sample(_, logits, draws, count=1):
        return CudaOps.sample(triton_ops, logits.to(triton_ops.device), draws, count)

    monkeypatch.setattr(Runner, "run", run_remotely)
    monkeypatch.setattr(Worker, "_step", count_step)
    monkeypatch.setattr(type(_sample), "run", count_launch)
    monkeypatch.setattr(LogitsProcessors, "apply", count_operations)
    monkeypatch.setattr("forerun.ops.cpu.CpuOps.sample", sample)
    return counts


def test_with_penalties_and_a_schema_a_step_copies_once_and_launches_nothing_for_each_node(tiny_target, steps):
    with LLM(tiny_target, device="cpu", speculative_config={"model": "[ngram]", "shape": [2, 1]}) as llm:
        llm.generate([list(range(320))], PARAMS)
        llm.generate([list(range(320))] * 4, PARAMS)
    sampled = [step for step in steps if step["kernels"]]
    assert len({step["guesses"] for step in sampled}) > 2
    assert {(step["passes"], step["copies"], step["kernels"]) for step in sampled} == {(1, 1, 2)}
    operations = {step["operations"] for step in sampled}
    assert len(operations) == 1 and 0 < operations.pop() < 100


def test_a_draft_model_adds_one_copy_for_each_level(tiny_target, tiny_drafter, steps):
    with LLM(tiny_target, device="cpu", speculative_config={"model": str(tiny_drafter), "shape": [2, 2]}) as llm:
        llm.generate([[3, 4, 5]] * 2, PARAMS)
    assert max(step["passes"] for step in steps) == 3
    assert all(step["copies"] == step["passes"] for step in steps)
