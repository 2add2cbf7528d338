"""How many passes does lookup save once it has seen other requests of the same kind?

For each kind, ten requests run on an engine that forgets everything before each. Then it answers fifty others, and the
ten run again. No prompt is ever shown twice to an engine that remembers it.
"""

import random
from collections.abc import Callable, Iterator
from itertools import islice

from benchmarks.models import SMOL_1_7B, load, weights_at
from benchmarks.part import Figures, Part, Results, Unit
from benchmarks.settings import Settings
from benchmarks.tables import MISSING, number, table
from forerun import SamplingParams

EARLIER, NEW, TOKENS = 50, 10, 72

FIRST_NAMES = (
    "Anna Ben Carla David Elena Farid Grace Hugo Ines Jonas Keiko Liam Maya Noah Olga Priya Rosa Sam Tom Yusuf"
)
LAST_NAMES = "Adams Baker Chen Diaz Evans Fischer Gupta Hill Ito Jones Khan Lopez Meyer Novak Okafor Park Rossi Silva"
FIRMS = "Acme Brightline Corvus Deltaworks Evergreen Fairway Granite Harbor Ironwood Juniper Keystone Lumen Northwind"
CITIES = (
    "Austin Berlin Cairo Dublin Geneva Houston Lisbon Madrid Nairobi Osaka Oslo Prague Seattle Sydney Toronto Turin"
)
JOBS = "baker chemist dentist designer driver editor farmer lawyer librarian nurse pilot plumber teacher translator"
GOODS = "chairs laptops lamps printers cables tiles helmets pumps monitors uniforms batteries shelves"
MONTHS = "January February March April May June July August September October November December"
PURPOSES = (
    "to apologize for the late delivery of {number} {goods}",
    "to ask for a quote for {number} {goods}",
    "to confirm their order of {goods}, due on {date}",
    "to remind them of an unpaid invoice of ${number}0",
    "to thank them for the meeting in {city}",
    "to invite them to our trade fair in {city} on {date}",
    "to complain about {number} damaged {goods}",
    "to announce new prices for {goods} from {date}",
)
BIOGRAPHIES = (
    "{name}, {number}, is a {job} at {firm} in {city}.",
    "At {number}, {name} has left home for {city}, where {firm} needed a {job}.",
    "{firm} of {city} has hired {name}, a {number}-year-old {job}.",
    "My neighbor in {city} is {name}, who is {number} and works for {firm} as a {job}.",
    "The {job} {name} turned {number} on {date}, and {firm} threw a party in {city}.",
)


def facts(dice: random.Random) -> dict[str, object]:
    def one_of(words: str) -> str:
        return dice.choice(words.split())

    return {
        "name": f"{one_of(FIRST_NAMES)} {one_of(LAST_NAMES)}",
        "firm": one_of(FIRMS),
        "city": one_of(CITIES),
        "job": one_of(JOBS),
        "goods": one_of(GOODS),
        "number": dice.randint(21, 68),
        "date": f"{one_of(MONTHS)} {dice.randint(1, 28)}",
    }


def letter(dice: random.Random) -> str:
    return f"Write a short business letter to {{name}} of {{firm}} {dice.choice(PURPOSES)}.".format(**facts(dice))


def extraction(dice: random.Random) -> str:
    text = dice.choice(BIOGRAPHIES).format(**facts(dice))
    return f"Extract the name, age, occupation, employer and city from this text as JSON.\n\n{text}"


KINDS = {"Business letters": letter, "Extraction into JSON": extraction}


def questions(kind: Callable[[random.Random], str]) -> Iterator[list[dict[str, str]]]:
    """Conversations that all differ, and are the same in each run."""
    dice, seen = random.Random(0), set()
    while True:
        if (text := kind(dice)) not in seen:
            seen.add(text)
            yield [{"role": "user", "content": text}]


def measure(settings: Settings, model: str) -> Figures:
    params, figures = SamplingParams(temperature=0, max_tokens=TOKENS), {}
    with load(settings, model, weights_at(settings, 4), speculative_model="[ngram]", max_model_len=512) as llm:
        for kind in KINDS.values():
            chats, fresh = list(islice(questions(kind), EARLIER + NEW)), 0
            for chat in chats[EARLIER:]:
                fresh += llm.chat(chat, params, use_tqdm=False)[0].speculation.passes
                llm.reset_prefix_cache()
            llm.chat(chats[:EARLIER], params, use_tqdm=False)
            outputs = [llm.chat(chat, params, use_tqdm=False)[0] for chat in chats[EARLIER:]]
            figures[kind.__name__] = {
                "tokens": sum(len(each.outputs[0].token_ids) for each in outputs),
                "fresh_passes": fresh,
                "later_passes": sum(each.speculation.passes for each in outputs),
            }
            llm.reset_prefix_cache()
    return figures


def _table(results: Results) -> str:
    def cells(own: Figures) -> list[str]:
        return [number(own["tokens"] / own[key]) for key in ("fresh_passes", "later_passes")]

    ((_, figures),) = results
    return table(
        ["Lookup alone", "Tokens a pass, fresh", f"After {EARLIER} other requests of the kind"],
        [[name, *(cells(figures[kind.__name__]) if figures else [MISSING])] for name, kind in KINDS.items()],
    )


PART = Part("earlier-answers", [Unit(SMOL_1_7B, "4 bits", measure)], {"earlier-answers": _table})
