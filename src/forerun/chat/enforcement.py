"""Which of a request's tools is at fault when a grammar for its calls cannot be made."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from forerun.chat.request import ChatRequest
from forerun.chat.tools import arguments_schema
from forerun.config.structured import Constraint
from forerun.errors import InputError
from forerun.sampling.grammar import MAX_SCHEMA_BYTES


@contextmanager
def naming_the_tool(request: ChatRequest, compile_one: Callable[[Constraint], object]) -> Iterator[None]:
    """One grammar holds the calls of several tools. If it is refused, compile them one by one to name the cause."""
    try:
        yield
    except InputError:
        holds_all = request.options.tool_choice == "required" or request.params.json_schema is not None
        schemas = {tool.name: arguments_schema(tool) for tool in request.offered_tools if holds_all or tool.strict}
        if len(json.dumps(schemas, default=str)) > 2 * MAX_SCHEMA_BYTES:  # their size is cause enough
            raise
        for name, schema in schemas.items():
            try:
                compile_one(Constraint("json", schema))
            except InputError as error:
                raise InputError(f"The parameters of the tool {name}: {error}", param="tools") from None
        raise
