"""Idle work, which runs on the engine's thread and serves requests in its pauses."""

import threading
from dataclasses import replace
from queue import SimpleQueue

import pytest

from forerun import LLM, GenerationError, InputError, SamplingParams
from forerun.config import EngineConfig
from forerun.engine import Engine, idle
from tests.simulated import SimulatedExecutor

PATIENCE = 300


class Task:
    """Does a slice of work, and pauses, each time that the test allows it."""

    def __init__(self, events):
        self.stats = idle.LearningStats()
        self.events, self.pauses = events, SimpleQueue()
        self.working = threading.Semaphore(0)

    def run(self, pause):
        try:
            while True:
                self.events.append("slice")
                self.working.release()
                if (seconds := self.pauses.get(timeout=PATIENCE)) is None:
                    return
                pause(seconds)
        except idle.Stopped:
            self.events.append("stopped")
            raise


@pytest.fixture
def start(tiny_target):
    def start(create=None):
        executor, task = SimulatedExecutor(), Task([])
        executor.info = replace(executor.info, learning_bytes=1)
        executor.before_step = lambda plan: plan.chunks and task.events.append("step")
        start.executor = executor
        engine = Engine(EngineConfig(model=str(tiny_target)), lambda *_: executor, create or (lambda *_: task))
        assert task.working.acquire(timeout=PATIENCE)
        return LLM.around(engine), task

    return start


def test_a_request_runs_to_its_end_in_the_next_pause_and_is_served_after_the_task_has_returned(start):
    llm, task = start()
    llm.engine.submit([5], SamplingParams(max_tokens=3), lambda update: None)
    task.pauses.put(0)
    task.pauses.put(None)
    assert task.working.acquire(timeout=PATIENCE)
    assert len(llm.generate("A", SamplingParams(max_tokens=2))[0].outputs[0].token_ids) == 2
    assert task.events == ["slice", "step", "step", "step", "slice", "step", "step"]


def test_a_long_pause_serves_at_once_and_closing_cuts_it_short(start):
    llm, task = start()
    task.pauses.put(10 * PATIENCE)
    llm.generate("A", SamplingParams(max_tokens=1))
    llm.close()
    assert task.events == ["slice", "step", "stopped"] and start.executor.closed


def test_a_request_that_is_still_being_parsed_already_holds_the_task_back(start, monkeypatch):
    llm, task = start()
    monkeypatch.setattr(idle, "_GRACE", 10 * PATIENCE)
    monkeypatch.setattr(idle, "_last_sign", -float("inf"))
    task.pauses.put(0)
    assert task.working.acquire(timeout=PATIENCE)
    idle.note_request()
    task.pauses.put(0)
    assert not task.working.acquire(timeout=0.2)
    llm.close()
    assert task.events == ["slice", "slice", "stopped"]


def test_a_step_that_fails_in_a_pause_ends_the_request_and_stops_the_task(start):
    llm, task = start()
    start.executor.before_step = lambda plan: 1 / 0
    task.pauses.put(PATIENCE)
    with pytest.raises(GenerationError, match="ZeroDivisionError"):
        llm.generate("A")
    llm.close()
    assert task.events == ["slice", "stopped"] and start.executor.closed


def test_a_task_that_refuses_its_settings_frees_the_models(start):
    def refuse(*_):
        raise InputError("No such folder.")

    with pytest.raises(InputError, match="No such folder"):
        start(refuse)
    assert start.executor.closed
