"""Random conversations, as agents and chat programs send them. Each text has a word of its own, to be looked for."""

import random
from dataclasses import dataclass, field
from itertools import count

from tests.chat.templates import call, say, tool

EFFORTS = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass
class Drawn:
    messages: list = field(default_factory=list)
    tools: list = field(default_factory=list)
    effort: str = "high"
    prefill: str | None = None
    """The text of the last message, if the model is to continue it."""
    words: list = field(default_factory=list)
    """Those of the messages and the tools. Thoughts have none, since templates drop old ones by design."""
    results: list = field(default_factory=list)
    """The words of the results, in the order of their calls."""


def draw(seed, thoughts=True):
    rng, numbers, drawn = random.Random(seed), count(100), Drawn(effort=EFFORTS[seed % len(EFFORTS)])

    def word():
        drawn.words.append(f"w{next(numbers)}w")
        return drawn.words[-1]

    def text():
        return word() + rng.choice(["", "", " a < b", " [1]\nand", ' "é" 日本'])

    def parameter():
        return rng.choice(
            [
                lambda: {"type": "string", "description": word()},
                lambda: {"type": ["string", "null"], "description": word()},
                lambda: {"type": "string", "enum": [word(), word()]},
                lambda: {"type": "integer", "enum": [1, 2], "default": 1, "description": word()},
                lambda: {"anyOf": [{"type": "object", "properties": {word(): {"type": "number"}}}, {"const": word()}]},
                lambda: {"type": "array", "items": {"type": "object", "properties": {"type": {"description": word()}}}},
            ]
        )()

    def new_tool(name):
        properties = {
            key: parameter() for key in rng.sample(["path", "description", "type", "limit"], rng.randrange(4))
        }
        return tool(name, description=word(), parameters={"type": "object", "properties": properties})

    def assistant(content, **others):
        reasoning = {"reasoning_content": "Let me see."} if rng.random() < 0.4 and thoughts else {}
        return say("assistant", content, **reasoning, **others)

    def reminders():
        return [say("system", text())] if rng.random() < 0.2 else []

    def calls_and_results():
        calls = [
            call(rng.choice(["read", "grep"]), {"path": word()}, f"call_{next(numbers)}")
            for _ in range(rng.choice([1, 1, 2, 3]))
        ]
        answered = [each for each in calls if rng.random() < 0.85]
        results = [say("tool", word(), tool_call_id=each["id"]) for each in answered]
        drawn.results += [each["content"] for each in results]
        interrupts = len(answered) < len(calls) or rng.random() < 0.25
        replies = [*rng.sample(results, len(results)), *reminders(), *([say("user", text())] if interrupts else [])]
        return [assistant(text() if rng.random() < 0.4 else "", tool_calls=calls), *replies]

    messages = drawn.messages
    drawn.tools += [new_tool("read"), new_tool("grep")] if rng.random() < 0.8 else []
    messages += [say("system", text()) for _ in range(rng.choice([0, 1, 1, 2]))]
    if not messages or rng.random() < 0.8:
        messages += [assistant(text())] if rng.random() < 0.2 else []
        messages += [say("user", text()) for _ in range(rng.choice([1, 1, 2]))] + reminders()
    for _ in range(rng.randrange(5)):
        if rng.random() < 0.6:
            messages += calls_and_results()
        else:
            messages += [assistant(text()), *reminders(), say("user", text())]
    if rng.random() < 0.25:
        drawn.prefill = rng.choice(["", "", "<think>\n", "<think>\nSo.\n</think>\n\n"]) + text() + rng.choice(["", " "])
        messages.append(say("assistant", drawn.prefill))
    return drawn
