"""Several models behind one port. Their workers are scripted, and the budget holds two of the three."""

import json
import threading
from contextlib import closing, contextmanager
from dataclasses import replace

import openai
import pytest
import torch

from forerun.config import EngineConfig
from forerun.engine import Engine
from forerun.engine.idle import LearningStats
from forerun.errors import ModelError
from forerun.ops.platform import HostPlatform, Memory
from forerun.server.models import slot
from forerun.server.models.base import Model
from forerun.server.models.language import LanguageModel
from forerun.server.models.memory import SharedMemory
from forerun.server.settings import ModelConfig, ServerConfig
from tests.checkpoints.test_lora import QUERY, write_adapter
from tests.server.process import PATIENCE, wait_until
from tests.server.scripted import ScriptedWorker, serving_models

HI = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/responses/input_tokens": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 9},
    "/v1/messages/count_tokens": {"messages": HI},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
}


class Learner:
    stats = LearningStats()

    def run(self, pause):
        pass


class Shelf:
    """Each model writes its own name. A test can hold up or spoil a load, by the model's name."""

    def __init__(self, sizes):
        self.sizes, self.workers, self.faults, self.gates, self.learners = sizes, {}, {}, {}, {}

    def start(self, name, config, room):
        def start_worker(*arguments):
            room.reserve(self.sizes[name])
            if name in self.gates:
                self.gates[name].wait(PATIENCE)
            if name in self.faults:
                raise self.faults[name]
            worker = self.workers[name] = ScriptedWorker(*arguments)
            worker.text, worker.info = name, replace(worker.info, learning_bytes=name in self.learners)
            return worker

        return Engine(config, start_worker, lambda *_: self.learners[name])

    def loaded(self):
        return "".join(card["id"] for card in self.server.call("/v1/models")[1]["data"] if card["loaded"])

    def ask(self, name):
        return self.server.client.completions.create(model=name, prompt="Hi").choices[0].text

    def hold_stream(self, name):
        """A stream that runs until its worker is released."""
        self.ask(name)
        self.workers[name].hold()
        return self.server.client.completions.create(model=name, prompt="Hi", stream=True)

    def send(self, name):
        """A request that has to wait."""
        connection = self.server.send("/v1/completions", {"model": name, "prompt": "Hi"})
        wait_until(lambda: self.slot(name).waiting)
        return connection

    def slot(self, name):
        return self.server.models.find(name)

    def tick(self):
        """Until the server has looked at its models twice more."""
        seen, settle = [], self.server.models.settle
        self.server.models.settle = lambda: seen.append(settle())
        wait_until(lambda: len(seen) > 2)
        del self.server.models.settle


def answer_of(connection):
    with closing(connection):
        response = connection.getresponse()
        body = json.loads(response.read())
        return body["choices"][0]["text"] if response.status == 200 else response.status


def text_of(stream):
    return "".join(chunk.choices[0].text for chunk in stream)


@pytest.fixture
def shelf_of(tiny_target, monkeypatch):
    monkeypatch.setattr(SharedMemory, "capacity", lambda self, reserved: 250)

    @contextmanager
    def served(sizes=None, idle_timeout=None, kinds=(), **settings):
        shelf = Shelf(sizes or dict.fromkeys("abc", 100))

        class Scripted(LanguageModel):
            def start_engine(self, config, room):
                return shelf.start(self.name, config, room)

        engine = EngineConfig(model=str(tiny_target), max_num_seqs=1)
        listed = [
            ModelConfig(names=(name,), engine=replace(engine, seed=place), idle_timeout=idle_timeout)
            for place, name in enumerate(shelf.sizes)
        ]
        with serving_models(listed, [*kinds, Scripted], **settings) as shelf.server:
            try:
                yield shelf
            finally:
                for each in *shelf.gates.values(), *shelf.workers.values():
                    each.set() if isinstance(each, threading.Event) else each.release()

    return served


@pytest.fixture
def shelf(shelf_of):
    with shelf_of() as served:
        yield served


def test_models_load_on_demand_and_the_longest_unused_leaves_for_room(shelf):
    assert shelf.loaded() == ""
    seen = [(shelf.ask(name), shelf.loaded()) for name in "abacb"]
    assert seen == [("a", "a"), ("b", "ab"), ("a", "ab"), ("c", "ac"), ("b", "bc")]


def test_every_route_takes_the_named_model_and_refuses_any_that_is_not_listed(shelf, tiny_drafter):
    for path, body in ROUTES.items():
        status, answer = shelf.server.call(path, body | {"model": "b"})
        assert (status, answer.get("model", "b")) == (200, "b"), path
        status, answer = shelf.server.call(path, body | {"model": str(tiny_drafter)})
        assert status == 404 and "It has 'a', 'b', 'c'." in answer["error"]["message"], path
    assert shelf.loaded() == "b"
    assert shelf.server.call("/v1/completions", {"prompt": "Hi"})[1]["model"] == "a"
    wait_until(lambda: not any(each.users for each in shelf.server.models.slots))


def test_an_idle_model_leaves_rather_than_one_that_is_in_use(shelf):
    stream = shelf.hold_stream("a")
    assert [shelf.ask(name) for name in "bc"] == ["b", "c"] and shelf.loaded() == "ac"
    shelf.workers["a"].release()
    assert text_of(stream) == "a"


def test_a_model_finishes_its_requests_before_it_leaves_and_newcomers_cannot_keep_it(shelf):
    first, second = shelf.hold_stream("a"), shelf.hold_stream("b")
    for_c = shelf.send("c")
    wait_until(lambda: shelf.slot("c").claim)
    for_a = shelf.send("a")
    shelf.tick()
    assert shelf.loaded() == "ab"
    shelf.workers["a"].release()
    assert (text_of(first), answer_of(for_c)) == ("a", "c")
    shelf.workers["b"].release()
    assert (text_of(second), answer_of(for_a)) == ("b", "a")
    assert shelf.server.metric("forerun:model_loads_total", model_name="a") == 2


def test_no_model_leaves_for_a_client_that_has_gone(shelf):
    streams = [shelf.hold_stream(name) for name in "ab"]
    with closing(shelf.send("c")):
        wait_until(lambda: shelf.slot("c").claim)
    wait_until(lambda: shelf.slot("c").state == "unloaded")
    for name, stream in zip("ab", streams, strict=True):
        shelf.workers[name].release()
        assert text_of(stream) == name
    shelf.tick()
    assert shelf.loaded() == "ab" and shelf.ask("c") == "c"


def test_a_small_model_stays_if_a_large_one_must_leave_anyway_and_need_not_wait_for_that(shelf_of):
    with shelf_of({"a": 200, "b": 200, "c": 20, "d": 20}) as shelf:
        shelf.ask("c")
        stream = shelf.hold_stream("a")
        for_b = shelf.send("b")
        wait_until(lambda: shelf.slot("b").claim)
        assert shelf.ask("d") == "d"
        shelf.workers["a"].release()
        assert (text_of(stream), answer_of(for_b), shelf.loaded()) == ("a", "b", "bcd")


def test_a_slow_load_holds_up_no_other_model_and_its_requests_count_as_queued(shelf_of):
    with shelf_of(max_queued_requests=1) as shelf:
        shelf.gates["a"] = threading.Event()
        shelf.ask("b")
        first = shelf.send("a")
        assert shelf.ask("b") == "b"
        second = shelf.send("a")
        wait_until(lambda: len(shelf.slot("a").waiting) == 2)
        with pytest.raises(openai.RateLimitError):
            shelf.ask("a")
        shelf.gates["a"].set()
        assert [answer_of(first), answer_of(second)] == ["a", "a"]


def test_a_stop_answers_the_requests_that_wait_for_a_load(shelf):
    shelf.gates["a"] = threading.Event()
    waiting = shelf.send("a")
    shelf.server.server.should_exit = True
    assert answer_of(waiting) == 503


@pytest.mark.parametrize("fault", [ModelError("Its file is cut short."), MemoryError("Its file is cut short.")])
def test_a_failed_load_fails_its_own_requests_and_is_tried_again_later(shelf, monkeypatch, fault):
    shelf.faults["a"] = fault
    for _ in range(2):
        with pytest.raises(openai.InternalServerError, match=r"'a' cannot be loaded.*Its file is cut short") as raised:
            shelf.ask("a")
        assert raised.value.status_code == 503
        shelf.faults.clear()
    assert [shelf.ask(name) for name in "bc"] == ["b", "c"] and shelf.server.call("/health")[0] == 200
    shelf.slot("a")._retry_at -= slot._RETRY_SECONDS
    assert shelf.ask("a") == "a"


def test_a_model_that_can_never_fit_puts_no_other_out(shelf_of):
    with shelf_of({"a": 100, "b": 251}) as shelf:
        shelf.ask("a")
        with pytest.raises(openai.InternalServerError, match="does not fit"):
            shelf.ask("b")
        assert shelf.loaded() == "a"


def test_memory_that_is_reserved_but_not_yet_used_is_not_counted_twice(monkeypatch):
    """Other programs have all but 4 GB. A reservation does not lower that figure until its pages are written."""
    available = 4_000_000_000
    monkeypatch.setattr(HostPlatform, "memory", lambda self: Memory(64_000_000_000, available, shared=True))
    memory = SharedMemory(HostPlatform(), ServerConfig())
    assert memory.capacity(reserved=3_000_000_000) == pytest.approx(4e9, abs=3e7)
    written = b"x" * 100_000_000
    available -= len(written)
    assert memory.capacity(reserved=3_000_000_000) == pytest.approx(4e9, abs=3e7)


def test_an_engine_that_dies_is_loaded_again(shelf):
    shelf.ask("a")
    shelf.workers["a"].crash = RuntimeError("Broken.")
    with pytest.raises(openai.InternalServerError, match="Broken"):
        shelf.ask("a")
    assert shelf.server.call("/health")[0] == 200 and shelf.ask("a") == "a"


def test_a_model_leaves_when_idle_but_not_while_it_writes_or_learns(shelf_of):
    with shelf_of(dict.fromkeys("abc", 10), idle_timeout=0) as shelf:
        learners = shelf.learners = {name: Learner() for name in "ab"}
        stream = shelf.hold_stream("a")
        learners["a"].stats = LearningStats(active=False)
        shelf.ask("b"), shelf.ask("c")
        shelf.tick()
        assert shelf.loaded() == "ab"
        learners["b"].stats = LearningStats(active=False)
        shelf.workers["a"].release()
        assert text_of(stream) == "a"
        wait_until(lambda: shelf.loaded() == "")


@pytest.mark.parametrize(("idle_timeout", "loaded"), [(None, "a"), (-1, "a"), (0, "")])
def test_an_only_model_loads_at_the_start_and_stays_unless_it_has_a_timeout(
    shelf_of, monkeypatch, idle_timeout, loaded
):
    monkeypatch.setattr("forerun.server.models.pool._IDLE_SECONDS", 0)
    with shelf_of({"a": 100}, idle_timeout) as shelf:
        assert shelf.loaded() == loaded and shelf.ask("a") == "a"
        shelf.tick()
        assert shelf.loaded() == loaded


def test_metrics_are_by_model_and_outlast_an_unload(shelf):
    for name in "aabc":
        shelf.server.client.completions.create(model=name, prompt=[5] * 40)
    for name, expected in {
        "forerun:model_loaded": [0, 1, 1],
        "forerun:model_reserved_bytes": [0, 100, 100],
        "vllm:prompt_tokens_total": [80, 40, 40],
        "vllm:prefix_cache_hits_total": [32, 0, 0],
        "vllm:e2e_request_latency_seconds_count": [2, 1, 1],
    }.items():
        assert [shelf.server.metric(name, model_name=each) for each in "abc"] == expected, name
    types = [line for line in shelf.server.call("/metrics")[1].splitlines() if line.startswith("# TYPE")]
    assert len(types) == len(set(types))


def test_a_model_of_another_kind_is_refused_without_a_load_and_is_no_default(shelf_of):
    class Painter(Model):
        kind, purpose, close = "paint", "paints", None
        claims = staticmethod(lambda config: config.seed == 0)

    with shelf_of(kinds=[Painter]) as shelf:
        with pytest.raises(openai.BadRequestError, match="it paints"):
            shelf.ask("a")
        assert shelf.server.call("/v1/completions", {"prompt": "Hi"})[1]["model"] == "b"
        cards = shelf.server.call("/v1/models")[1]["data"]
        assert [(card["kind"], card["max_model_len"]) for card in cards[:2]] == [("paint", None), ("generate", 32768)]


def test_a_stored_response_outlasts_its_model_and_another_can_go_on_from_it(shelf):
    first = shelf.server.client.responses.create(model="a", input="Hi")
    shelf.ask("b"), shelf.ask("c")
    assert shelf.server.client.responses.retrieve(first.id).output_text == "a"
    second = shelf.server.client.responses.create(model="c", input="More", previous_response_id=first.id)
    assert second.output_text == "c" and second.usage.input_tokens > first.usage.input_tokens


def test_an_only_model_that_exceeds_its_budget_is_refused_at_the_start(tiny_target):
    listed = [ModelConfig(names=("a",), engine=EngineConfig(model=str(tiny_target)))]
    with (
        pytest.raises(ModelError, match=r"does not fit.*--memory-gb"),
        serving_models(listed, [LanguageModel], memory_gb=0.1),
    ):
        pass


def test_an_adapter_on_a_served_model_writes_what_it_does_when_it_is_the_model(tiny_target, tmp_path):
    factors = {f"{QUERY}.lora_A.weight": torch.eye(4, 64), f"{QUERY}.lora_B.weight": 9 * torch.eye(64, 4)}
    adapter = str(write_adapter(tmp_path, tiny_target, factors))
    base = EngineConfig(model=str(tiny_target), speculative_model=None)
    engines = {"base": base, "tuned": replace(base, lora_path=adapter), "itself": replace(base, model=adapter)}
    listed = [ModelConfig(names=(name,), engine=engine) for name, engine in engines.items()]
    with serving_models(listed, [LanguageModel]) as server:
        answers = [server.client.completions.create(model=name, prompt="Once upon", temperature=0) for name in engines]
    plain, tuned, itself = (each.choices[0].text for each in answers)
    assert plain != tuned == itself
