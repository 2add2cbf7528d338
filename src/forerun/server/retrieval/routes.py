"""`/v1/embeddings` and `/v1/rerank`."""

import asyncio
import base64
import uuid
from functools import partial

import numpy as np
from fastapi import APIRouter, Request, Response

from forerun.errors import InputError
from forerun.server import limits
from forerun.server.models.encoders import EmbeddingModel, Reranker
from forerun.server.models.pool import Models
from forerun.server.protocol import Json
from forerun.server.retrieval.encoding import Encoding
from forerun.server.retrieval.request import EmbeddingRequest, RerankRequest
from forerun.server.wire import JsonResponse


def add_routes(router: APIRouter, models: Models) -> None:
    @router.post("/v1/embeddings")
    async def embeddings(request: EmbeddingRequest, http: Request) -> Response:
        model = await models.hold(request.model, EmbeddingModel, http)
        model.check_dimensions(request.dimensions)
        with Encoding(model, models.generations, http, "input", request.cut_at(model.max_model_len)) as encoding:
            texts = [encoding.bounded(text, f"input[{place}]") for place, text in enumerate(request.input)]
            vectors = model.shorten(await encoding.compute(texts), request.dimensions)

        def answer() -> Response:
            data = [
                {"object": "embedding", "index": index, "embedding": _spell(vector, request.encoding_format)}
                for index, vector in enumerate(vectors)
            ]
            return JsonResponse({"object": "list", "model": model.name, "data": data, "usage": _usage(encoding)})

        return await asyncio.to_thread(answer)

    @router.post("/v1/rerank")
    @router.post("/v2/rerank")  # Cohere's newer client
    @router.post("/rerank")
    async def rerank(request: RerankRequest, http: Request) -> Response:
        if len(request.query) * len(request.documents) > limits.MAX_BODY_BYTES:
            message = f"The query is read once for each document, up to {limits.MAX_BODY_BYTES:,} characters in all."
            raise InputError(f"{message} Shorten it, or send fewer documents.", param="query")
        model = await models.hold(request.model, Reranker, http)
        with Encoding(model, models.generations, http, "documents", request.cut_at(model.max_model_len)) as encoding:
            query = encoding.bounded(request.query, "query")
            texts = [encoding.bounded(text, f"documents[{place}]") for place, text in enumerate(request.documents)]
            if most := request.max_tokens_per_doc:
                texts = [await encoding.step(partial(model.first_tokens, text, most)) for text in texts]
            scores = await encoding.compute([(query, text) for text in texts])
        results = [
            {"index": index, "relevance_score": float(scores[index])}
            | ({"document": {"text": request.documents[index]}} if request.return_documents else {})
            for index in np.argsort(-scores, kind="stable")[: request.top_n or None].tolist()
        ]
        head = {"id": f"rerank-{uuid.uuid4().hex}", "model": model.name}
        return JsonResponse(head | {"results": results, "usage": _usage(encoding)})


def _spell(vector: np.ndarray, encoding_format: str) -> str | list[float]:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode() if encoding_format == "base64" else vector.tolist()


def _usage(encoding: Encoding) -> Json:
    return {"prompt_tokens": encoding.tokens, "total_tokens": encoding.tokens}
