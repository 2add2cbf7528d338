"""Schemas as generators write them. Random walks through each grammar are judged by jsonschema or by pydantic."""

import json
import pathlib
from enum import StrEnum
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from forerun.config.structured import Constraint
from forerun.sampling.grammar import GrammarCompiler
from forerun.text.tokenizer import Tokenizer
from tests.tiny import EOS, VOCAB_SIZE

BOOLEAN = {"type": "boolean"}


@pytest.fixture(scope="module")
def tokenizer(tiny_target):
    return Tokenizer(tiny_target)


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer, VOCAB_SIZE)


def walks(compiled, tokenizer, count=12):
    """Random texts that the grammar allows. They lean towards punctuation, so that they end."""
    pieces = [tokenizer.token_bytes(token) for token in range(VOCAB_SIZE)]
    weights = np.array([20.0 if piece in (b'"', b"}", b"]", b",") else 1.0 for piece in pieces])
    dice = np.random.default_rng(0)
    for _ in range(count):
        grammar, tokens = compiled.start(frozenset({EOS})), []
        while EOS not in tokens:
            odds = weights * grammar.allowed()
            tokens.append(int(dice.choice(VOCAB_SIZE, p=odds / odds.sum())))
            grammar.advance(tokens[-1])
        yield tokenizer.decode(tokens)


def can_write(compiled, tokenizer, value):
    grammar, text = compiled.start(frozenset({EOS})), json.dumps(value).encode()
    while text:
        fitting = [t for t in np.flatnonzero(grammar.allowed()).tolist() if text.startswith(tokenizer.token_bytes(t))]
        if not fitting:
            return False
        grammar.advance(fitting[0])
        text = text.removeprefix(tokenizer.token_bytes(fitting[0]))
    return grammar.allowed()[EOS]


class Colour(StrEnum):
    RED = "red"
    GREEN = "green"


class Leaf(pydantic.BaseModel, extra="forbid"):
    kind: Literal["leaf", "bud"] = "leaf"


class Branch(pydantic.BaseModel, extra="forbid"):
    kind: Literal["branch"] = "branch"
    next: Annotated["Leaf | Branch", pydantic.Field(discriminator="kind")]


@pytest.mark.parametrize(
    ("kind", "example"),
    [
        (pathlib.Path, "a/b"),
        (pydantic.SecretStr, "open sesame"),
        (bytes, "raw"),
        (pydantic.Base64Bytes, "aGk="),
        (pydantic.UUID4, "9b2f0c1e-5d3a-4e7b-8c6d-0123456789ab"),
        (Annotated[int, pydantic.Field(ge=-(2**63), le=2**63 - 1)], -1_700_000_000_000_000_001),
        (Annotated[int, pydantic.Field(gt=2**60, lt=2**60 + 1000)], 2**60 + 500),
        (dict[Colour, bool], {"green": True}),
        (dict[Annotated[str, pydantic.Field(max_length=2)], bool], {"ab": True}),
        (Branch, {"kind": "branch", "next": {"kind": "branch", "next": {"kind": "bud"}}}),
    ],
)
def test_pydantic_accepts_what_its_schema_lets_a_model_write(compiler, tokenizer, kind, example):
    adapter = pydantic.TypeAdapter(kind)
    compiled = compiler.compile(Constraint("json", adapter.json_schema()))
    assert can_write(compiled, tokenizer, example)
    for text in walks(compiled, tokenizer):
        adapter.validate_json(text)


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def record(names, **others):
    return {"type": "object", "propertyNames": names, "additionalProperties": BOOLEAN, **others}


DECIMAL = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
SCHEMAS = {
    "zod record": (record({"type": "string"}), {"any name": True}),
    "zod record of an enum": (record({"enum": ["a", "b"]}, required=["a", "b"]), {"a": True, "b": False}),
    "zod record of a pattern": (record({"type": "string", "pattern": "^[a-c]+$"}), {"cab": True}),
    "names that rule out a property": (record({"const": "a"}, properties={"b": BOOLEAN}), {"a": True}),
    "zod format with a pattern": ({"type": "string", "format": "starts_with", "pattern": "^ab.*"}, "abc"),
    "zod float32": ({"type": "number", "minimum": -3.4028234663852886e38, "maximum": 3.4028234663852886e38}, -2.5),
    "zod union by a number": ({"oneOf": [closed(k={"const": 1}), closed(k={"const": 2})]}, {"k": 2}),
    "zod optional items": ({"type": "array", "items": {"anyOf": [{"not": {}}, BOOLEAN]}}, [True]),
    "zod pointer into a record": (
        closed(a=record({"enum": ["x"]}), b={"$ref": "#/properties/a/additionalProperties"}),
        {"a": {"x": True}, "b": False},
    ),
    "Go struct": (
        {
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            "$id": "https://example.com/user",
            **closed(parent={"oneOf": [{"$ref": "#"}, {"type": "null"}]}, id={"$ref": "#/$defs/id"}),
            "additionalProperties": {"not": {}},
            "$defs": {"id": {"type": "integer", "format": "uint64", "minimum": 0, "maximum": 2**64 - 1}},
        },
        {"parent": {"parent": None, "id": 0}, "id": 2**62 + 1},
    ),
    "Go slice": ({"type": ["null", "array"], "items": BOOLEAN, "uniqueItems": False}, [True, True]),
    "pydantic 2.12 Decimal": (DECIMAL, "-1.50"),
    "pydantic 2.12 Decimal or number": (
        {"anyOf": [{"type": "number"}, DECIMAL | {"pattern": r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$))"}]},
        1.5,
    ),
    "constants with titles": ({"oneOf": [{"const": 1, "title": "One"}, {"const": True}, {"enum": [2, "1"]}]}, 2),
    "branches without a type": (
        {"oneOf": [{"properties": {"k": {"const": tag}}, "additionalProperties": False} for tag in "ab"]},
        {"k": "b"},
    ),
    "oneOf beside anyOf": ({"anyOf": [{"enum": [1, 2]}], "oneOf": [{"const": 2}, {"const": 3}]}, 2),
    "a pattern for a listed name": (
        {"properties": {"a": {}}, "patternProperties": {"^a$": BOOLEAN}, "additionalProperties": False},
        {"a": True},
    ),
    "a pattern for more names": (
        closed(a=BOOLEAN) | {"patternProperties": {"^a+$": BOOLEAN}},
        {"a": True, "aa": False},
    ),
    "an anchor": ({"$ref": "#flag", "$defs": {"flag": {"$anchor": "flag", **BOOLEAN}}}, True),
    "keywords as names": (closed(format=BOOLEAN, title={"const": {"not": {}}}), {"format": True, "title": {"not": {}}}),
    "many optional properties": (
        {"properties": {f"p{i}": BOOLEAN for i in range(520)}, "required": ["z"]},
        {"p9": True, "z": 1},
    ),
}


@pytest.mark.parametrize(("schema", "example"), SCHEMAS.values(), ids=SCHEMAS)
def test_whatever_is_written_fits_the_schema_as_it_was_given(compiler, tokenizer, schema, example):
    compiled, validator = compiler.compile(Constraint("json", schema)), jsonschema.Draft202012Validator(schema)
    assert can_write(compiled, tokenizer, example)
    for text in walks(compiled, tokenizer):
        validator.validate(json.loads(text))
