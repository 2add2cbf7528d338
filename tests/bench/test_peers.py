import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from forerun import InputError, SamplingParams
from forerun.bench.mode import Question
from forerun.bench.peers.server import KEY_VARIABLE, ServerMode
from forerun.errors import GenerationError

USAGE = {"usage": {"completion_tokens": 3, "prompt_tokens": 7}, "choices": []}
CHUNKS = [{"choices": [{"delta": delta}]} for delta in ({"role": "assistant"}, {"content": "A"}, {"content": "B"})]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        key = self.server.key
        allowed = key is None or self.headers["Authorization"] == f"Bearer {key}"
        self.reply(200 if allowed else 401, self.server.models)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == self.server.missing:
            return self.reply(404, "no such route")
        if body.keys() & self.server.refused:
            return self.reply(400, "unknown field")
        self.server.bodies.append(body)
        events = [*(json.dumps(chunk, ensure_ascii=False) for chunk in self.server.chunks), "[DONE]"]
        self.reply(200, "".join(f"data: {event}\n\n" for event in events), self.server.stream_type)

    def reply(self, status, text, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.key, server.refused, server.bodies, server.chunks = None, set(), [], [*CHUNKS, USAGE]
        server.missing, server.stream_type = None, "text/event-stream"
        server.models = json.dumps({"data": [{"id": "first"}, {"id": "ours"}]})
        server.connect = lambda: ServerMode("other", f"http://127.0.0.1:{server.server_port}", "ours")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def question(text="Hi", **settings):
    return Question([{"role": "user", "content": text}], SamplingParams(**settings))


def test_it_counts_tokens_as_the_server_does_and_spells_out_the_sampling(server):
    [reply] = server.connect().answer([question(temperature=0.5, seed=4)])
    assert (reply.text, reply.tokens, reply.prompt_tokens) == ("AB", 3, 7)
    assert reply.asked < reply.first < reply.last
    sent = {"model": "ours", "temperature": 0.5, "top_p": 1, "top_k": -1, "min_p": 0, "seed": 4, "max_tokens": 16}
    assert sent.items() <= server.bodies[-1].items()


def test_only_a_batch_of_new_prompts_may_use_the_peers_cache(server):
    peer = server.connect()
    for texts in ("a", "bc", "ad"):
        peer.answer([question(text) for text in texts])
    bodies = server.bodies[-5:]
    assert [body["cache_prompt"] for body in bodies] == [False, True, True, False, False]
    assert len({body["cache_salt"] for body in bodies}) == 3


def test_a_strict_server_gets_only_the_fields_that_it_takes(server):
    server.refused = {"cache_salt", "top_k"}
    peer = server.connect()
    assert peer.answer([question()])[0].text == "AB"
    with pytest.raises(InputError, match="top_k cannot be passed on to the peer other"):
        peer.check(question(top_k=5))


def test_a_peer_that_answers_from_its_cache_is_pointed_out(server, caplog):
    server.chunks[-1] = {"usage": USAGE["usage"] | {"prompt_tokens_details": {"cached_tokens": 4}}}
    server.connect().answer([question()])
    assert "found prompts in its cache" in caplog.text


def test_a_peer_that_may_not_share_a_batchs_opening_is_pointed_out(server, caplog):
    peer, batch = server.connect(), [question("An opening. " * 30 + end) for end in "ab"]
    peer.answer(batch)
    assert not caplog.text
    peer.answer(batch)
    assert "common opening" in caplog.text


def test_a_peer_that_does_not_really_stream_is_pointed_out(server, caplog):
    server.chunks = [CHUNKS[1], {"usage": USAGE["usage"] | {"completion_tokens": 64}}]
    server.connect().answer([question()])
    assert "whole answer at once" in caplog.text


def test_a_server_of_chats_alone_is_a_peer_for_chats(server):
    server.missing = "/v1/completions"
    peer = server.connect()
    peer.warm_up()
    assert peer.answer([question(top_k=5)])[0].text == "AB"
    with pytest.raises(InputError, match="only chats"):
        peer.check(question()._replace(raw=True))


def test_the_key_comes_from_the_environment(server, monkeypatch):
    server.key = "secret"
    with pytest.raises(InputError, match=KEY_VARIABLE):
        server.connect()
    monkeypatch.setenv(KEY_VARIABLE, "secret")
    assert server.connect().model == "ours"


@pytest.mark.parametrize(
    ("chunks", "cause"),
    [(CHUNKS, "without its usage"), ([{"error": "overloaded"}], "overloaded"), ([[1]], "not OpenAI's")],
)
def test_a_broken_stream_is_an_error_that_names_the_peer(server, chunks, cause):
    server.chunks = chunks
    with pytest.raises(GenerationError, match=f"peer other.*{cause}"):
        server.connect().answer([question()])


def test_a_server_of_something_else_is_refused(server):
    server.models = "<html>"
    with pytest.raises(GenerationError, match="not OpenAI's"):
        server.connect()


def test_an_answer_that_is_no_stream_is_an_error_that_names_the_peer(server):
    server.stream_type = "application/json"
    with pytest.raises(GenerationError, match=r"peer other.*not OpenAI's.*application/json"):
        server.connect().answer([question()])


def test_a_line_separator_in_the_text_does_not_end_an_event(server):
    server.chunks = [{"choices": [{"delta": {"content": "A\u2028B\x85"}}]}, USAGE]
    assert server.connect().answer([question()])[0].text == "A\u2028B\x85"


def test_a_peer_that_hangs_up_is_named_with_its_address(server, monkeypatch):
    monkeypatch.setattr(Handler, "do_GET", lambda handler: None)
    with pytest.raises(GenerationError, match=f"peer other at 127.0.0.1:{server.server_port} does not answer"):
        server.connect()
