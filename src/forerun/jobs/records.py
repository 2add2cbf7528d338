"""The record of one result: a line of JSON."""

import json
from typing import Any

from forerun.outputs import CompletionOutput, PositionLogprobs, RequestOutput

FORMAT = "forerun.result"
VERSION = 1

Record = dict[str, Any]


def result(output: RequestOutput, **identity: Any) -> Record:
    """The record of a request that ran. Its first sample's fields stand at the top, where `jq .text` finds them."""
    record = failure(output.error, **identity) | _sample(output.outputs[0])
    stats = output.speculation
    record["prompt_tokens"] = len(output.prompt_token_ids)
    record["speculation"] = {"drafted": stats.drafted, "accepted": stats.accepted, "passes": stats.passes}
    if len(output.outputs) > 1:
        record["samples"] = [_sample(sample) for sample in output.outputs]
    if output.prompt_logprobs is not None:
        record["prompt_logprobs"] = [each and _position(each) for each in output.prompt_logprobs]
    return record


def failure(error: str | None, **identity: Any) -> Record:
    """The record of a request that could not run."""
    return {"format": FORMAT, "version": VERSION, **identity, "error": error, "text": None, "finish_reason": "error"}


def samples(record: Record) -> list[Record]:
    return record.get("samples", [record])


def line(record: Record) -> str:
    """The record as JSON that any reader takes for one line, and that commands no terminal."""
    text = json.dumps(record, ensure_ascii=False)
    if not text.isprintable():
        text = "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in text)
    return text + "\n"


def _sample(sample: CompletionOutput) -> Record:
    fields: Record = {
        "text": sample.text,
        "finish_reason": sample.finish_reason,
        "stop_reason": sample.stop_reason,
        "completion_tokens": len(sample.token_ids),
    }
    if sample.reasoning or sample.tool_calls:
        fields |= {"reasoning": sample.reasoning, "content": sample.content, "tool_calls": sample.tool_calls}
    if sample.logprobs is not None:
        fields["logprobs"] = [_position(position) for position in sample.logprobs]
    return fields


def _position(position: PositionLogprobs) -> list[Record]:
    # JSON has no infinity.
    return [
        {"id": token, "text": each.decoded_token, "logprob": max(each.logprob, -9999.0), "rank": each.rank}
        for token, each in position.items()
    ]
