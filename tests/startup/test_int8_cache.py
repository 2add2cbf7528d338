from types import SimpleNamespace

import pytest

from forerun import LLM, SamplingParams
from forerun.checkpoints.checkpoint import Checkpoint
from forerun.config import EngineConfig
from forerun.drafters.spec import Setup
from forerun.errors import InputError
from forerun.ops.cpu import CpuOps
from forerun.ops.reference import ReferenceOps
from forerun.paging.layout import CacheSizes
from forerun.runtime.cache import KVCache
from forerun.runtime.spec import read_spec
from forerun.startup.budget import Budget
from forerun.startup.drafting import choose_drafters
from forerun.startup.selfcheck import checked
from tests.tiny import write_tiny_model

PROMPTS = ["the and of to the and of to the and", "go by " * 40]


def test_the_int8_cache_moves_the_scores_a_little_and_speculation_not_at_all(tiny_target):
    def outputs(**arguments):
        with LLM(tiny_target, **arguments) as llm:
            params = SamplingParams(temperature=0.8, seed=1, max_tokens=30, logprobs=0, ignore_eos=True)
            return llm.generate(PROMPTS, params)

    def first_score(output):
        return next(iter(output.outputs[0].logprobs[0].values())).logprob

    exact, plain = outputs(speculative_model=None), outputs(speculative_model=None, kv_cache_dtype="int8")
    guessed = outputs(kv_cache_dtype="int8", speculative_model=str(tiny_target), speculative_config={"shape": [2, 2]})
    assert [each.outputs for each in guessed] == [each.outputs for each in plain]
    assert sum(each.speculation for each in guessed).accepted
    assert all(0 < abs(first_score(a) - first_score(b)) < 0.05 for a, b in zip(exact, plain, strict=True))


def test_the_budget_counts_the_bytes_that_an_int8_page_takes(tmp_path):
    spec = read_spec(Checkpoint.open(write_tiny_model(tmp_path, head_dim=64)))
    (pages,) = KVCache(CpuOps(), spec, CacheSizes(5), "int8").state.pages.values()
    assert pages.keys.nbytes + pages.values.nbytes == 5 * spec.page_bytes("int8")


def test_the_budget_counts_a_draft_models_pages_in_int8_too(tiny_target):
    config = EngineConfig(model=str(tiny_target), speculative_model=str(tiny_target), kv_cache_dtype="int8")
    checkpoint = Checkpoint.of(config)
    spec = read_spec(checkpoint)
    draft, *_ = choose_drafters(Setup(config, checkpoint, spec, ReferenceOps()), Budget(config, spec, spec.dtype))
    assert draft.footprint.page == spec.page_bytes("int8")


def test_the_cuda_back_end_refuses_an_int8_cache_before_it_loads():
    with pytest.raises(InputError, match="CUDA back end has no int8 cache"):
        checked(
            SimpleNamespace(name="cuda", has_int8_cache=False),
            EngineConfig(model="any", kv_cache_dtype="int8"),
            spec=None,
        )
