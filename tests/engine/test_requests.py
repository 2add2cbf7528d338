"""The forms that `LLM` takes, and the requests that it refuses."""

import io
import threading

import numpy as np
import pytest

from forerun import LLM, InputError, SamplingParams
from forerun.sampling.grammar import GrammarCompiler
from forerun.speculation._trees import NgramTable

HELLO = [{"role": "user", "content": "hi"}]


def test_every_form_of_prompt_gives_the_same_text(simulate, tokenizer):
    llm, _ = simulate()
    ids = tokenizer.encode("the end")
    params = SamplingParams(seed=3)
    forms = ["the end", {"prompt": "the end"}, {"prompt_token_ids": ids}, ids, np.array(ids)]
    outputs = llm.generate(forms, params) + [llm.generate(form, params)[0] for form in forms]
    assert [output.prompt for output in outputs] == ["the end", "the end", None, None, None] * 2
    assert all(output.prompt_token_ids == ids and output.finished for output in outputs)
    assert len({output.outputs[0].text for output in outputs}) == 1
    assert len({output.request_id for output in outputs}) == 10
    assert llm.generate([]) == []


def test_outputs_keep_the_order_of_their_prompts_and_settings(simulate):
    llm, _ = simulate()
    outputs = llm.generate(list("ABC"), [SamplingParams(max_tokens=count) for count in (9, 1, 4)])
    assert [(output.prompt, len(output.outputs[0].token_ids)) for output in outputs] == [("A", 9), ("B", 1), ("C", 4)]
    times = outputs[0].metrics
    assert times.arrival_time <= times.first_token_time <= outputs[2].metrics.finished_time <= times.finished_time


def test_chat_takes_one_conversation_or_many_and_the_templates_options(simulate):
    llm, _ = simulate()
    assert [output.prompt for output in llm.chat([HELLO, HELLO]) + llm.chat(HELLO)] == [
        "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    ] * 3
    [output] = llm.chat(
        HELLO,
        chat_template="{{ mood }} {{ messages[0].content }}",
        chat_template_kwargs={"mood": "calm"},
    )
    assert output.prompt == "calm hi"
    assert llm.get_tokenizer().decode(output.prompt_token_ids) == "calm hi"


def test_unseeded_requests_and_their_samples_differ_but_follow_the_engines_seed(simulate):
    def texts(**arguments):
        outputs = simulate(**arguments)[0].generate(["A", "A"], SamplingParams(n=2))
        return [sample.text for output in outputs for sample in output.outputs]

    assert len({*texts(), *texts()}) == 8
    assert texts(seed=1) == texts(seed=1) != texts(seed=2)


def test_the_prefix_cache_serves_a_second_request_until_it_is_reset(simulate):
    llm, executor = simulate()
    assert [llm.generate("A" * 40)[0].num_cached_tokens for _ in range(2)] == [0, 32]
    llm.reset_prefix_cache()
    assert (llm.generate("A" * 40)[0].num_cached_tokens, executor.resets) == (0, 1)
    stats = llm.engine.stats()
    assert (stats.prefix_cache_queries, stats.prefix_cache_hits) == (120, 32)
    assert (stats.steps, stats.draft_seconds, stats.target_seconds) == (48, 12.0, 24.0)


def test_a_prediction_reaches_the_worker_as_tokens(simulate, tokenizer):
    llm, executor = simulate()
    llm.generate("A", SamplingParams(prediction="the end"))
    assert executor.plans[0].admitted[0].prediction == tokenizer.encode("the end")


def test_schemas_are_compiled_and_predictions_indexed_once_and_not_on_the_engines_thread(tiny_target, monkeypatch):
    calls = []

    def recorded(function):
        def record(*arguments):
            calls.append((function.__qualname__, threading.current_thread()))
            return function(*arguments)

        return record

    monkeypatch.setattr(GrammarCompiler, "compile", recorded(GrammarCompiler.compile))
    for module in "engine.preparation", "drafters.lookup":
        monkeypatch.setattr(f"forerun.{module}.NgramTable", recorded(NgramTable))
    params = SamplingParams(n=3, json_schema={"const": "the cat and the dog"}, prediction="the cat " * 200)
    with LLM(tiny_target, speculative_config={"model": "[ngram]", "shape": [1, 1]}) as llm:
        outputs = llm.generate(["A", "B"], params)
    assert {sample.text for output in outputs for sample in output.outputs} == {'"the cat and the dog"'}
    names = ["GrammarCompiler.compile", "NgramTable", "NgramTable"]
    assert calls == [(name, threading.current_thread()) for name in names]


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("", {}, "prompt is empty"),
        ("A" * 120, {}, "maximum context length is 64 tokens.* has 120 tokens.*max_model_len"),
        ("A" * 100, {}, "has 100 tokens.*max_model_len"),
        ("A" * 64, {}, "has 64 tokens.*enlarge the cache"),
        ("\ud83d", {}, "lone surrogate"),
        ([1, 320], {}, "token id 320, but the vocabulary's ids run from 0 to 319"),
        ([-1], {}, "token id -1"),
        ([1, 2.0], {}, "list of token ids"),
        ([True], {}, "list of token ids"),
        (b"bytes", {}, "list of token ids"),
        (None, {}, "list of token ids"),
        ({"prompt": 5}, {}, "must be text"),
        ({"prompt": "A", "multi_modal_data": 1}, {}, "multi_modal_data"),
        ("A", {"logit_bias": {320: 1}}, "logit_bias has the token id 320"),
        ("A", {"stop_token_ids": [-4]}, "stop_token_ids has the token id -4"),
        ("A", {"logprobs": 21}, "max_logprobs is 20"),
        ("A", {"prompt_logprobs": 321}, "only 320 tokens"),
        ("A", {"json_schema": {"type": "nonsense"}}, "(?i)schema"),
    ],
)
def test_a_bad_request_is_refused_before_any_of_its_batch_runs(simulate, prompt, params, message):
    llm, executor = simulate(context=100, pages=4)
    with pytest.raises(InputError, match=message) as refusal:
        llm.generate(["fine", prompt], [SamplingParams(), SamplingParams(**params)])
    assert "index 1" in str(refusal.value)
    with pytest.raises(InputError, match=message):
        llm.stream(prompt, SamplingParams(**params))
    llm.close()
    assert executor.plans == []


def test_settings_of_the_wrong_kind_or_number_are_refused(simulate):
    llm, _ = simulate()
    with pytest.raises(InputError, match="must be a SamplingParams"):
        llm.generate("A", {"temperature": 0})
    with pytest.raises(InputError, match="2 prompts but 1 SamplingParams"):
        llm.generate(["A", "B"], [SamplingParams()])


def test_a_context_longer_than_the_models_is_refused(tiny_target):
    with pytest.raises(InputError, match="max_model_len is 513, but the model's context holds 512"):
        LLM(tiny_target, max_model_len=513)


@pytest.mark.parametrize("use_tqdm", [True, False])
def test_a_long_batch_shows_progress_unless_told_not_to(simulate, monkeypatch, capsys, use_tqdm):
    monkeypatch.setattr("forerun.llm._SECONDS_BEFORE_PROGRESS", 0)
    simulate()[0].generate(list("ABC"), use_tqdm=use_tqdm)
    assert ("3/3" in capsys.readouterr().err) == use_tqdm


def test_the_bar_appears_before_any_prompt_has_finished(simulate, monkeypatch):
    drawn = threading.Event()

    class Screen(io.StringIO):
        def write(self, text):
            if "0/3" in text:
                drawn.set()
            return super().write(text)

    llm, executor = simulate()
    executor.before_step = lambda plan: executor.plans or drawn.wait(60)
    monkeypatch.setattr("forerun.llm._SECONDS_BEFORE_PROGRESS", 0.01)
    monkeypatch.setattr("forerun.llm._SECONDS_BETWEEN_REDRAWS", 0.01)
    monkeypatch.setattr("sys.stderr", Screen())
    llm.generate(list("ABC"))
    assert drawn.is_set()


def test_a_prompt_past_a_shortened_context_is_told_what_shortened_it(tiny_target):
    with LLM(tiny_target, speculative_model=None, max_model_len=8) as llm:
        with pytest.raises(InputError, match="raise max_model_len"):
            llm.generate([5] * 8)
        with pytest.raises(InputError, match="longer context"):
            llm.generate([5] * 512)
    with (
        LLM(tiny_target, speculative_model=None, num_gpu_blocks_override=1) as llm,
        pytest.raises(InputError, match=r"length is 16 tokens.*num_gpu_blocks_override"),
    ):
        llm.generate([5] * 16)


def test_a_vllm_script_runs_on_the_real_worker(tiny_target, tiny_drafter):
    prompts = ["the end of", "what we can"]
    params = SamplingParams(temperature=0.7, top_p=0.9, max_tokens=40, seed=1, logprobs=2, prompt_logprobs=1)
    llm = LLM(
        model=str(tiny_target),
        speculative_model=str(tiny_drafter),
        num_speculative_tokens=5,
        gpu_memory_utilization=0.9,
        dtype="float16",
        use_v2_block_manager=True,
    )
    for prompt, output in zip(prompts, llm.generate(prompts, params), strict=True):
        [sample] = output.outputs
        assert output.prompt == prompt
        assert sample.text == llm.get_tokenizer().decode(sample.token_ids, skip_special_tokens=True)[: len(sample.text)]
        assert [next(iter(position)) for position in sample.logprobs] == sample.token_ids
        assert [next(iter(position)) for position in output.prompt_logprobs[1:]] == output.prompt_token_ids[1:]
        assert sample.token_ids and output.speculation.passes >= len(sample.token_ids) - output.speculation.accepted


def test_a_change_to_the_settings_reaches_only_later_requests_and_is_checked_then(simulate):
    llm, _ = simulate(says="one two three")
    params = SamplingParams(max_tokens=50, stop=["three"])
    stream = llm.stream("a", params)
    params.stop[0], params.max_tokens = "two", 40
    assert "".join(update.text for update in stream) == "one two "
    assert llm.generate("a", params)[0].outputs[0].text == "one "
    params.top_p = 2
    with pytest.raises(InputError, match="top_p"):
        llm.generate("a", params)
