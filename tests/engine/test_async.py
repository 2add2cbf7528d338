import argparse
import asyncio
import dataclasses
import threading

import pytest

from forerun import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    EngineArgs,
    GenerationError,
    InputError,
    RequestOutputKind,
    SamplingParams,
    TokensPrompt,
)
from tests.server.process import wait_until

TEXT = "one two three and four"


@pytest.fixture
def simulated(simulate, tiny_target):
    """An `AsyncLLM`, its executor, and an `LLM` that writes the same."""
    llm, _ = simulate(says=TEXT)
    _, executor = simulate(says=TEXT)
    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model=tiny_target))
    yield engine, executor, llm
    engine.shutdown()


def in_lockstep(executor):
    """Let the engine write one token for each release, so that no two updates are merged."""
    turns, write = threading.Semaphore(0), executor.next_token
    executor.next_token = lambda *arguments: turns.acquire(timeout=60) and write(*arguments)
    return turns


async def collect(outputs, turns=None):
    found = []
    async for output in outputs:
        found.append(output)
        if turns:
            turns.release()
    return found


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_each_kind_of_output_adds_up_to_what_llm_gives(simulated, kind):
    engine, executor, llm = simulated
    params = SamplingParams(max_tokens=50, logprobs=0, output_kind=kind)
    [expected] = llm.generate("a", params)[0].outputs
    turns = in_lockstep(executor)
    turns.release(100 if kind is RequestOutputKind.FINAL_ONLY else 1)
    stream = engine.generate("a", params, "mine")
    params.max_tokens = 1
    outputs = asyncio.run(collect(stream, turns))
    samples = [output.outputs[0] for output in outputs]
    assert [(each.request_id, each.finished) for each in outputs] == [("mine", False)] * (len(outputs) - 1) + [
        ("mine", True)
    ]
    assert samples[-1].cumulative_logprob == expected.cumulative_logprob
    if kind is RequestOutputKind.DELTA:
        assert [each.token_ids for each in samples] == [[token] for token in expected.token_ids]
        assert "".join(each.text for each in samples) == TEXT
    else:
        assert samples[-1] == expected
        counts = range(1, len(expected.token_ids) + 1) if kind is RequestOutputKind.CUMULATIVE else None
        assert [len(each.token_ids) for each in samples] == list(counts or [len(expected.token_ids)])


def test_requests_of_one_loop_run_together_and_a_bad_one_harms_none(simulated):
    engine = simulated[0]

    async def main():
        prompts = ["a", TokensPrompt(prompt_token_ids=[10**6]), TokensPrompt(prompt_token_ids=[5, 6])]
        streams = [engine.generate(prompt, SamplingParams(n=2, max_tokens=50)) for prompt in prompts]
        return await asyncio.gather(*map(collect, streams), return_exceptions=True)

    first, refusal, last = asyncio.run(main())
    assert isinstance(refusal, InputError)
    assert [sample.text for outputs in (first, last) for sample in outputs[-1].outputs] == [TEXT] * 4


@pytest.mark.parametrize("how", ["abort", "cancel"])
def test_a_request_that_is_aborted_or_cancelled_stops(simulated, how):
    engine, executor, _ = simulated
    turns = in_lockstep(executor)

    async def main():
        task = asyncio.create_task(collect(engine.generate("a", SamplingParams(max_tokens=50), "mine")))
        while not engine.engine.stats().running:
            await asyncio.sleep(0.01)
        if how == "abort":
            await engine.abort("mine")
        else:
            task.cancel()
            await asyncio.wait([task])
        turns.release(100)
        return None if task.cancelled() else await task

    outputs = asyncio.run(main())
    assert how == "cancel" or outputs[-1].outputs[0].finish_reason == "abort"
    wait_until(lambda: not engine.engine.stats().running)
    assert engine.engine.stats().steps == 1


def test_the_death_of_the_engine_is_raised(simulated):
    engine, executor, _ = simulated
    executor.run = lambda plan: 1 / 0
    with pytest.raises(GenerationError, match="ZeroDivisionError"):
        asyncio.run(collect(engine.generate("a")))
    with pytest.raises(GenerationError):
        asyncio.run(engine.check_health())


def test_engine_args_come_from_a_scripts_flags_and_can_be_changed(simulate, tiny_target):
    simulate()
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    parser.add_argument("--own")
    flags = (
        f'--model {tiny_target} --max-model-len 0.1k --no-enable-prefix-caching --speculative-config {{"lookup":false}}'
    )
    args = EngineArgs.from_cli_args(parser.parse_args(flags.split()))
    args.trust_remote_code, args.max_num_seqs = True, None
    config = LLM.from_engine_args(args).engine.config
    assert (config.max_model_len, config.enable_prefix_caching, config.speculation.lookup) == (100, False, False)
    assert LLM(**dataclasses.asdict(args)).engine.config == config
    with pytest.raises(InputError, match="Did you mean 'max_num_seqs'"):
        args.max_num_seq = 1


def test_vllms_arguments_of_a_call_are_taken_only_where_they_change_nothing(simulate):
    llm, _ = simulate(says="one")
    assert llm.generate("a", lora_request=None, priority=[0])[0].outputs[0].text == "one"
    with pytest.raises(InputError, match="lora_request must be None"):
        llm.chat([{"role": "user", "content": "a"}], None, False, "adapter")
