"""Embeddings and reranking, against sentence-transformers used directly."""

import importlib.util
import json
import shutil
import threading
from contextlib import closing

import numpy as np
import pytest

from forerun.bench.peers.endpoint import Endpoint
from forerun.config import EngineConfig
from forerun.server.models.encoders import EmbeddingModel
from forerun.server.models.kinds import KINDS
from forerun.server.settings import ModelConfig
from tests.server.process import PATIENCE, wait_until
from tests.server.scripted import serving_models

pytestmark = pytest.mark.weights

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "What is the capital of France?"
TEXTS = ["Bananas are yellow.", "Paris is the capital of France.", "", "Où est 東京?\n", "The Seine is a river. " * 40]
LONG = " ".join(f"Day {number} was fine." for number in range(150))
EMBED, RERANK = "/v1/embeddings", "/v1/rerank"


def listed(**models):
    return [ModelConfig(names=(name,), engine=EngineConfig(model=str(model))) for name, model in models.items()]


@pytest.fixture(scope="module")
def library():
    return pytest.importorskip("sentence_transformers")


@pytest.fixture(scope="module")
def embedder(library):
    return library.SentenceTransformer(EMBEDDER, device="cpu")


@pytest.fixture(scope="module")
def reranker(library):
    return library.CrossEncoder(RERANKER, device="cpu")


@pytest.fixture(scope="module")
def roberta(library, embedder, tmp_path_factory):
    """Random, with a dense layer and a default prompt. Of the 40 positions that it says it has, 39 can be used."""
    from sentence_transformers.sentence_transformer.modules import Dense
    from transformers import RobertaConfig, RobertaModel

    folder = tmp_path_factory.mktemp("roberta")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    RobertaModel(RobertaConfig(vocab_size=30522, max_position_embeddings=40, pad_token_id=0, **sizes)).save_pretrained(
        folder
    )
    embedder.tokenizer.save_pretrained(folder)
    model = library.SentenceTransformer(str(folder), prompts={"query": "query "}, default_prompt_name="query")
    model.append(Dense(8, 4))
    model.save(str(folder), create_model_card=False)
    return folder, model


@pytest.fixture(scope="module")
def served(roberta, tiny_target):
    models = listed(embed=EMBEDDER, tiny=tiny_target, rerank=RERANKER, roberta=roberta[0])
    with serving_models(models, KINDS, api_keys=("none",)) as server:
        yield server


def vectors(served, texts, model="embed", **fields):
    answer = served.client.embeddings.create(model=model, input=texts, extra_body=fields)
    assert [each.index for each in answer.data] == list(range(len(answer.data)))
    return np.array([each.embedding for each in answer.data]), answer.usage.prompt_tokens


def scores(answer):
    return [each["relevance_score"] for each in sorted(answer["results"], key=lambda each: each["index"])]


@pytest.mark.parametrize("encoding_format", ["float", "base64"])
def test_embeddings_and_their_usage_match_the_librarys(served, embedder, encoding_format):
    texts = TEXTS * 2  # more than one batch
    got, tokens = vectors(served, texts, encoding_format=encoding_format)
    np.testing.assert_allclose(got, embedder.encode(texts), atol=1e-4)
    assert tokens == sum(map(len, embedder.tokenizer(texts)["input_ids"]))


def test_fewer_dimensions_are_the_first_ones_at_unit_length(served, embedder):
    expected = embedder.encode([QUERY], truncate_dim=32, normalize_embeddings=True)
    np.testing.assert_allclose(vectors(served, QUERY, dimensions=32)[0], expected, atol=1e-4)


def test_a_long_text_is_cut_as_the_library_cuts_it_if_the_request_asks(served, embedder, reranker):
    for fields in {"truncate_prompt_tokens": -1}, {"truncate": True}:
        got, tokens = vectors(served, [LONG, LONG * 100], **fields)
        np.testing.assert_allclose(got, embedder.encode([LONG] * 2), atol=1e-4)
        assert tokens == 2 * 256
    short = vectors(served, "one two three four", truncate_prompt_tokens=4)[0]
    np.testing.assert_allclose(short, embedder.encode(["one two"]), atol=1e-4)
    for fields, read in (
        ({"truncate_prompt_tokens": -1}, LONG),
        ({"max_tokens_per_doc": 3}, "Day 0 was"),
        ({"max_tokens_per_doc": 2**70}, LONG),
    ):
        answer = served.call(RERANK, {"query": QUERY, "documents": [LONG], **fields})[1]
        np.testing.assert_allclose(scores(answer), reranker.predict([(QUERY, read)]), atol=1e-4)


def test_a_default_prompt_a_dense_layer_and_the_last_position_all_count(served, roberta):
    got, tokens = vectors(served, "one " * 36, "roberta")
    np.testing.assert_allclose(got, roberta[1].encode(["one " * 36]), atol=1e-4)
    assert (tokens, served.call(EMBED, {"model": "roberta", "input": "one " * 37})[0]) == (39, 400)


def test_scores_match_the_librarys_and_come_best_first(served, reranker):
    expected = reranker.predict([(QUERY, text) for text in TEXTS])
    answer = served.call(RERANK, {"model": "rerank", "query": QUERY, "documents": TEXTS})[1]
    np.testing.assert_allclose(scores(answer), expected, atol=1e-4)
    assert [each["document"]["text"] for each in answer["results"]] == [TEXTS[i] for i in np.argsort(-expected)]
    coheres = {"query": QUERY, "documents": [{"text": text} for text in TEXTS], "top_n": 1, "return_documents": False}
    best = {"index": 1, "relevance_score": pytest.approx(expected[1], abs=1e-4)}
    assert served.call("/v2/rerank", coheres)[1]["results"] == [best]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        (EMBED, {"input": [[9906, 1917]]}, "check_embedding_ctx_length=False"),
        (EMBED, {"input": [9906, 1917]}, "check_embedding_ctx_length=False"),
        (EMBED, {"input": ["Hi", "one " * 255]}, "256 tokens, but input[1] has 257 tokens"),
        (EMBED, {"input": "a " * 500_000}, "1000000 characters"),
        (EMBED, {"input": []}, "at least 1"),
        (EMBED, {"input": ["a"] * 2049}, "at most 2048"),
        (EMBED, {"input": "a", "dimensions": 385}, "only 384"),
        (EMBED, {"input": "a", "truncate_prompt_tokens": 257}, "from 1 to 256"),
        (EMBED, {"input": LONG, "truncate_prompt_tokens": 1}, "cannot be cut"),
        (EMBED, {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        (EMBED, {"input": "a", "normalize": False}, "normalize: This server does not support"),
        (EMBED, {"input": "a", "model": "tiny"}, "writes text"),
        (EMBED, {"input": "a", "model": "rerank"}, "/v1/rerank"),
        ("/v1/completions", {"prompt": "a", "model": "embed"}, "/v1/embeddings"),
        (RERANK, {"query": QUERY, "documents": ["a", LONG]}, "512 tokens, but documents[1]"),
        (RERANK, {"query": "a" * 5000, "documents": ["a"] * 1000}, "once for each document"),
        (RERANK, {"query": QUERY, "documents": [{"image": "a.png"}]}, "documents.0"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_its_cause(served, route, body, cause):
    status, answer = served.call(route, body)
    assert status == 400 and cause in answer["error"]["message"]


def test_a_client_that_takes_the_first_model_gets_one_that_writes(served, monkeypatch):
    monkeypatch.setenv("KEY", served.key)
    assert Endpoint("server", f"http://127.0.0.1:{served.port}", "KEY").models()[0] == "tiny"


def test_both_routes_need_the_key(served):
    assert [served.call(route, {}, Authorization="")[0] for route in (EMBED, RERANK)] == [401, 401]


def test_a_request_stops_within_a_batch_when_its_client_leaves(served, monkeypatch):
    batches, left = [], threading.Event()

    def compute(self, inputs, cut_at):
        batches.append(inputs)
        left.wait(PATIENCE)
        return np.zeros((len(inputs), 4))

    monkeypatch.setattr(EmbeddingModel, "compute", compute)
    with closing(served.send(EMBED, {"input": [TEXTS[-1]] * 100})):
        wait_until(lambda: batches)
    served.call("/health")  # The server has seen the connection close by the time it answers a later one.
    left.set()
    wait_until(lambda: served.metric("vllm:request_success_total", model_name="embed", finished_reason="abort"))
    assert len(batches) == 1


def test_an_encoder_that_lacks_weights_is_not_filled_at_random(roberta, tiny_target, tmp_path):
    config = shutil.copytree(roberta[0], tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 2}))
    with serving_models(listed(tiny=tiny_target, embed=config.parent), KINDS) as server:
        status, answer = server.call(EMBED, {"input": "a"})
    assert status == 503 and "fewer weights" in answer["error"]["message"]


def test_without_the_library_an_encoders_requests_say_how_to_install_it(roberta, tiny_target, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        "importlib.util.find_spec", lambda name, *rest: None if "sentence_t" in name else find(name, *rest)
    )
    with serving_models(listed(tiny=tiny_target, embed=roberta[0]), KINDS) as server:
        status, answer = server.call(EMBED, {"input": "a"})
    assert status == 503 and ".[embeddings]" in answer["error"]["message"]


@pytest.mark.parametrize(("given", "longest"), [(32768, 256), (100, 100)])
def test_a_max_model_len_that_is_meant_for_larger_models_is_only_a_bound(library, given, longest):
    model = ModelConfig(names=("embed",), engine=EngineConfig(model=EMBEDDER, max_model_len=given))
    with serving_models([model], KINDS) as server:
        assert server.call("/v1/models/embed")[1]["max_model_len"] == longest
