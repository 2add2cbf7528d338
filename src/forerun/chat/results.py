"""Pairs results with their calls. Most templates show no ids, so a model pairs them by their order alone."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from forerun.chat.conversation import Call, Message
from forerun.chat.roles import Messages, joined

_NO_RESULT = "This call gave no result."


def in_order_of_calls(messages: Messages, unanswered_calls: bool) -> Messages:
    """The results of a turn follow it at once, in the order of its calls, each with its call's id and name.

    A note stands for a missing result that would shift later ones. Unless the template takes `unanswered_calls`, one
    stands for any that is missing. A result that comes after the assistant has gone on says which call it answers.
    """
    ordered: list[Message] = []
    earlier: dict[str | None, str] = {}
    for turns, replies in _exchanges(messages):
        results = [each for each in replies if each.role == "tool"]
        first = next((place for place, turn in enumerate(turns) if turn.calls), None)
        if first is None:
            ordered += [*turns, *(_if_late(each, earlier) for each in replies)]
            continue
        if results:  # Some clients give each of several parallel calls a turn of its own.
            turns = [*turns[:first], joined(turns[first:])]
        ordered += [_with_distinct_ids(turn, len(ordered) + place) for place, turn in enumerate(turns)]
        calls = ordered[-1].calls
        answers = _answers(turns[-1].calls, results, earlier)
        count = len(calls) if replies and not unanswered_calls else max(answers, default=-1) + 1
        ordered += [_result_of(call, answers.get(place)) for place, call in enumerate(calls[:count])]
        paired = set(map(id, answers.values()))
        ordered += [_if_late(each, earlier) for each in replies if id(each) not in paired]
        earlier |= {call.id: call.name for turn in turns for call in turn.calls if call.id}
    return ordered


def as_text(results: Messages) -> Message:
    """For a template that would not show them as results."""
    return Message("user", "\n".join(f"<tool_response>\n{result.text}\n</tool_response>" for result in results))


def _exchanges(messages: Messages) -> Iterator[tuple[Messages, Messages]]:
    """Each run of an assistant's turns, and all that follows before the next."""
    turns: Messages = []
    for is_assistants, run in groupby(messages, lambda message: message.role == "assistant"):
        if is_assistants:
            turns = list(run)
        else:
            yield turns, [replace(each) for each in run]  # Copies, so that each has an identity of its own.
            turns = []
    yield turns, []


def _answers(calls: Sequence[Call], results: Messages, earlier: dict[str | None, str]) -> dict[int, Message]:
    """The result for each call's place: found by its id, or else by its name, or else by its order."""
    answers: dict[int, Message] = {}

    def pair(left: Messages, of_call: Callable[[Call], object], of_result: Callable[[Message], object]) -> Messages:
        waiting: defaultdict[object, deque[int]] = defaultdict(deque)
        for place, call in enumerate(calls):
            if place not in answers:
                waiting[of_call(call)].append(place)
        unpaired = []
        for result in left:
            if places := waiting[of_result(result)]:
                answers[places.popleft()] = result
            else:
                unpaired.append(result)
        return unpaired

    left = pair(results, lambda call: call.id or None, _call_id)
    own = {call.id for call in calls}
    left = [
        each for each in left if not _call_id(each) or (_call_id(each) not in earlier and _call_id(each) not in own)
    ]
    left = pair(left, lambda call: call.name, lambda result: str(result.others.get("name")))
    pair(left, lambda _: None, lambda _: None)
    return answers


def _call_id(result: Message) -> str:
    return str(result.others.get("tool_call_id", ""))


def _with_distinct_ids(turn: Message, number: int) -> Message:
    """Some templates look a result's call up by its id."""
    if len(turn.calls) < 2 or len({call.id for call in turn.calls if call.id}) == len(turn.calls):
        return turn
    return replace(turn, calls=[replace(call, id=f"call_{number}_{place}") for place, call in enumerate(turn.calls)])


def _result_of(call: Call, result: Message | None) -> Message:
    result = result or Message("tool", _NO_RESULT)
    return replace(result, others={"name": call.name} | result.others | {"tool_call_id": call.id or ""})


def _if_late(message: Message, earlier: dict[str | None, str]) -> Message:
    if message.role != "tool" or (name := earlier.get(_call_id(message))) is None:
        return message
    return as_text([replace(message, text=f"The result of an earlier call of {name}:\n{message.text}")])
