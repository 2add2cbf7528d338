"""Threads, aborts, failures and shutting down."""

import gc
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

from forerun import GenerationError, SamplingParams
from forerun.chat.answer import AnswerReader
from forerun.engine.sample import Sample

PATIENCE = 300
LONG = SamplingParams(max_tokens=400, seed=0)


def tokens_of(outputs):
    return [sample.token_ids for output in outputs for sample in output.outputs]


def last_update(updates):
    while (update := updates.get(timeout=PATIENCE)).finish_reason is None:
        pass
    return update


class Gate:
    """Holds the engine inside each step until the test lets it go on."""

    def __init__(self, executor):
        self._entered, self._opened = threading.Event(), threading.Event()
        executor.before_step = self._hold

    def _hold(self, plan):
        self._entered.set()
        assert self._opened.wait(PATIENCE)

    def reached(self):
        assert self._entered.wait(PATIENCE)

    def open(self):
        self._opened.set()


def test_threads_on_a_cache_too_small_for_them_each_get_their_own_plain_results(simulate):
    prompts = [[f"{thread} {number} " * 4 for number in range(6)] for thread in range(4)]
    params = SamplingParams(max_tokens=50, seed=1, n=2)
    roomy, _ = simulate(pages=500)
    expected = [tokens_of(roomy.generate(batch, params)) for batch in prompts]
    llm, _ = simulate(pages=9, depth=None)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda batch: tokens_of(llm.generate(batch, params)), prompts)) == expected
    stats = llm.engine.stats()
    assert stats.preemptions > 0
    assert (stats.running, stats.waiting, stats.pages_used, stats.pages_total) == (0, 0, 0, 9)


def test_an_abort_ends_the_work_within_a_step_and_reaches_an_idle_worker(simulate):
    llm, executor = simulate()
    gate, updates, released = Gate(executor), SimpleQueue(), SimpleQueue()
    request = llm.engine.submit([5], LONG, updates.put)
    gate.reached()
    request.abort()
    request.abort()
    executor.before_step = lambda plan: released.put(plan.released)
    gate.open()
    assert last_update(updates).finish_reason == "abort"
    assert released.get(timeout=PATIENCE) == [0]
    assert (executor.rows, llm.engine.stats().pages_used, updates.empty()) == (1, 0, True)


def test_requests_that_arrive_during_a_step_count_as_waiting(simulate):
    llm, executor = simulate()
    gate = Gate(executor)
    llm.engine.submit([5], SamplingParams(), lambda update: None)
    gate.reached()
    llm.engine.submit([5], SamplingParams(n=3), lambda update: None)
    stats = llm.engine.stats()
    gate.open()
    assert (stats.running, stats.waiting, stats.pages_used) == (1, 3, 1)


def test_leaving_a_stream_aborts_its_request(simulate):
    llm, executor = simulate()
    left = threading.Event()
    executor.before_step = lambda plan: not executor.plans or left.wait(PATIENCE)
    for _ in llm.stream("Q", LONG):
        break
    left.set()
    llm.reset_prefix_cache()  # It returns only once the abort before it has been seen.
    assert executor.rows <= 2
    assert llm.engine.stats().running == 0


def test_ctrl_c_aborts_only_that_call_and_leaves_the_engine_usable(simulate):
    llm, executor = simulate()
    caught, bystander = threading.Event(), SimpleQueue()

    def interrupt_once(plan):
        if not caught.is_set():
            llm.engine.submit([5], SamplingParams(), bystander.put)
            # Again and again, since a signal that comes just before the caller blocks does not wake it.
            while not caught.wait(0.05):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def raise_once(*_):
        signal.signal(signal.SIGINT, lambda *_: None)
        raise KeyboardInterrupt

    executor.before_step = interrupt_once
    previous = signal.signal(signal.SIGINT, raise_once)
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["A", "B"], LONG)
        caught.set()
        assert last_update(bystander).finish_reason == "length"
    finally:
        signal.signal(signal.SIGINT, previous)
    assert executor.rows == 2 + 16
    assert len(llm.generate("A")[0].outputs[0].token_ids) == 16


def test_a_callback_that_raises_harms_only_its_own_request(simulate, caplog):
    llm, executor = simulate()
    calls = []

    def faulty(update):
        calls.append(update)
        raise SystemExit

    llm.engine.submit([5], LONG, faulty)
    assert len(llm.generate("A")[0].outputs[0].token_ids) == 16
    assert ([each.finish_reason for each in calls], executor.rows, llm.engine.failure) == ([None, "error"], 17, None)
    assert "callback raised" in caplog.text


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("at_the_end", [False, True])
def test_a_parser_that_raises_fails_its_own_request_and_the_call_returns(simulate, monkeypatch, n, at_the_end):
    llm, _ = simulate()
    read, broken = AnswerReader.read, set()

    def read_or_raise(reader, update):
        is_due = update.finish_reason is not None or not at_the_end
        if reader in broken or (is_due and not broken):
            broken.add(reader)
            raise ValueError("no such tag")
        return read(reader, update)

    monkeypatch.setattr(AnswerReader, "read", read_or_raise)
    params = [SamplingParams(max_tokens=count, n=n, ignore_eos=True) for count in (4, 40)]
    failed, other = llm.chat([[{"role": "user", "content": text}] for text in "AB"], params)
    assert failed.finished and "ValueError: no such tag" in failed.error
    assert other.error is None and [len(sample.token_ids) for sample in other.outputs] == [40] * n


def test_tokens_that_cannot_be_turned_into_text_fail_only_their_own_request(simulate, monkeypatch):
    llm, _ = simulate()
    read = Sample.read

    def read_or_raise(sample, chunk, *rest):
        if chunk.sequence_id == 0:
            raise ValueError("no such token")
        return read(sample, chunk, *rest)

    monkeypatch.setattr(Sample, "read", read_or_raise)
    failed, other = llm.generate(["A", "B"])
    assert "no such token" in failed.error and len(other.outputs[0].token_ids) == 16
    assert (llm.engine.failure, llm.engine.stats().pages_used) == (None, 0)


def test_a_request_that_fails_keeps_its_text_and_the_results_of_the_others(simulate, tokenizer, caplog):
    llm, executor = simulate(depth=3)
    [letter], [poison] = tokenizer.encode("A"), tokenizer.encode("X")

    def next_token(admission, text):
        if text[0] == poison and len(text) == 4:
            raise FloatingPointError("The logits are NaN.")
        return letter

    executor.next_token = next_token
    failed, sound = llm.generate(["X", "Y"])
    assert (failed.error, failed.outputs[0].finish_reason, failed.outputs[0].text) == (
        "The logits are NaN.",
        "error",
        "AAA",
    )
    assert (sound.error, sound.outputs[0].text) == (None, "A" * 16)
    assert "1 of 2 requests failed" in caplog.text
    with pytest.raises(GenerationError, match="NaN"):
        llm.generate("X")
    assert list(llm.stream("X"))[-1].error == "The logits are NaN."


def test_an_exception_in_the_worker_fails_every_open_request_and_all_later_ones(simulate):
    llm, executor = simulate(max_num_seqs=1)
    updates = SimpleQueue()

    def crash(plan):
        llm.engine.submit([5], LONG, updates.put)
        raise MemoryError("no more")

    executor.before_step = crash
    with pytest.raises(GenerationError, match="MemoryError: no more"):
        llm.generate(["A", "B"])
    assert last_update(updates).error == llm.engine.failure
    with pytest.raises(GenerationError, match="no more"):
        llm.generate("A")
    llm.close()
    assert executor.closed


def test_closing_aborts_open_requests_and_refuses_new_ones(simulate):
    llm, executor = simulate()
    updates = SimpleQueue()
    executor.before_step = lambda plan: llm.close()
    with llm:
        llm.engine.submit([5], LONG, updates.put)
        assert last_update(updates).finish_reason == "abort"
    assert executor.closed and llm.engine.failure is None
    with pytest.raises(GenerationError, match="closed"):
        llm.generate("A")


def test_a_dropped_llm_frees_its_worker_without_waiting_for_the_collector(simulate):
    llm, executor = simulate()
    llm.generate("A")
    list(llm.stream("A"))
    gc.disable()
    try:
        del llm
        assert executor.closed
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_script_that_never_closes_exits_cleanly_in_the_middle_of_a_request(tiny_target):
    script = (
        "import sys; from forerun import LLM, SamplingParams\n"
        "llm = LLM(sys.argv[1], speculative_model=None)\n"
        "stream = llm.stream('A', SamplingParams(max_tokens=None, ignore_eos=True, n=8))\n"
        "print(len(next(stream).token_ids))"
    )
    run = subprocess.run([sys.executable, "-c", script, tiny_target], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, "1\n"), run.stderr
    assert "Traceback" not in run.stderr
