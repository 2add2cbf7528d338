"""The real server and engine in this process, over a worker that writes what a test tells it to."""

import threading
from contextlib import contextmanager
from dataclasses import fields

from forerun.config import EngineConfig
from forerun.engine import Engine
from forerun.paging.layout import CacheSizes
from forerun.server.lifecycle import Server
from forerun.server.models.language import LanguageModel
from forerun.server.models.pool import Models
from forerun.server.port import claim_port
from forerun.server.settings import ModelConfig, ServerConfig
from forerun.step import SequenceResult, StepResult, WorkerInfo
from tests.server.process import PATIENCE, Endpoint
from tests.tiny import EOS


class ScriptedWorker:
    """Writes `text` and stops, `stride` tokens at a time; without a text, it writes until the limit."""

    info = WorkerInfo(
        cache=CacheSizes(4096),
        max_model_len=32768,
        drafters=(),
        backend="scripted",
        weight_bytes=0,
        draft_weight_bytes=0,
        pass_bytes=0,
        pass_flops=0,
    )

    def __init__(self, config, checkpoint, tokenizer):
        self.tokenizer = tokenizer
        self.text = None
        self.stride = 1
        self.error = None
        self.crash = None
        self.admitted = []
        self.steps = None
        """A semaphore, if the test hands out steps one by one."""
        self._sequences = {}

    def hold(self):
        self.steps = threading.Semaphore(0)

    def release(self):
        steps, self.steps = self.steps, None
        if steps:
            steps.release()

    def run(self, plan):
        if plan.chunks and (steps := self.steps):
            steps.acquire(timeout=PATIENCE)
        if self.crash:
            raise self.crash
        self.admitted += plan.admitted
        self._sequences |= {admission.sequence_id: admission for admission in plan.admitted}
        return StepResult([self._write(chunk) for chunk in plan.chunks])

    def _write(self, chunk):
        admission, end = self._sequences[chunk.sequence_id], chunk.start + chunk.count
        written = end - admission.prompt_length
        if written < 0:
            return SequenceResult(chunk.sequence_id)
        count = min(self.stride, chunk.spare + 1, admission.max_length - end)
        if self.text is None:
            tokens = self.tokenizer.encode("x") * count
        else:
            tokens = [*self.tokenizer.encode(self.text), EOS][written : written + count]
        return SequenceResult(chunk.sequence_id, tokens, [None] * len(tokens), error=self.error)

    def reset_prefix_cache(self):
        pass

    def close(self):
        pass


@contextmanager
def scripted_server(model, chat_template=None, allow_control_tokens=False, **settings):
    workers = []

    def start_worker(*arguments):
        workers.append(ScriptedWorker(*arguments))
        return workers[0]

    chat = {"chat_template": chat_template, "allow_control_tokens": allow_control_tokens}
    engine = Engine(EngineConfig(model=str(model), max_num_seqs=2, **chat), start_worker)
    with serving(engine, **settings) as endpoint:
        endpoint.worker = workers[0]
        try:
            yield endpoint
        finally:
            workers[0].release()


@contextmanager
def serving(engine, name="tiny", **settings):
    """A server in this process whose only model is `engine`, which it closes when it ends."""

    class Started(LanguageModel):
        start_engine = staticmethod(lambda config, room: engine)

    own = {each.name: settings.pop(each.name) for each in fields(ModelConfig) if each.name in settings}
    with serving_models([ModelConfig(names=(name,), engine=engine.config, **own)], [Started], **settings) as endpoint:
        endpoint.engine = engine
        yield endpoint


@contextmanager
def serving_models(listed, kinds, **settings):
    config = ServerConfig(**{"shutdown_timeout": 0} | settings)
    with Models(config, listed, kinds) as models, claim_port("127.0.0.1", 0) as claimed:
        server = Server(models)
        endpoint = Endpoint(claimed.getsockname()[1])
        endpoint.models, endpoint.server, endpoint.socket = models, server, claimed
        thread = threading.Thread(target=server.run, args=([claimed],), daemon=True)
        thread.start()
        try:
            with endpoint.client:
                yield endpoint
        finally:
            server.should_exit = True
            thread.join()
