"""The limits on a request's schemas, whose masks the engine's thread computes for every sample in one step."""

import json
import math

from forerun.config.structural_tags import StructuralTags
from forerun.sampling.grammar import MAX_SCHEMA_BYTES, measure_schema
from forerun.server import limits
from forerun.server.errors import ApiError
from forerun.server.protocol import GenerationRequest, Json


def check_answer_schema(body: GenerationRequest, schema: Json) -> None:
    if body.ignore_eos or body.min_tokens:
        raise ApiError(400, "Structured output ends where its JSON does. Leave out ignore_eos and min_tokens.")
    _check_sizes(schema, body.samples)


def check_strict_tools(structural_tags: StructuralTags | None, samples: int) -> None:
    schemas = [each.source for each in structural_tags.constraints] if structural_tags else []
    size = sum(len(json.dumps(each, ensure_ascii=False, separators=(",", ":")).encode()) for each in schemas)
    if size > MAX_SCHEMA_BYTES:
        message = f"The schemas of the strict tools have {size:,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}."
        raise ApiError(400, f"{message} Make fewer of them strict.", param="tools")
    for schema in schemas:
        _check_sizes(schema, samples)


def _check_sizes(schema: Json, samples: int) -> None:
    sizes = measure_schema(schema)
    for size, most, counted in (
        (sizes.required_length, limits.MAX_DICTATED_CHARACTERS // samples, "characters of required text"),
        (sizes.optional_properties, int(limits.MAX_OPTIONAL_PROPERTIES / math.sqrt(samples)), "optional properties"),
    ):
        if size > most:
            message = f"A part of the schema has {size:,} {counted}, and the limit for this request is {most:,}."
            raise ApiError(400, f"{message} Shorten the schema, or ask for fewer samples.")
