"""How many passes does lookup save once it has seen other requests of the same kind?

    python benchmarks/earlier_answers.py MODEL

For each kind, ten requests run on an engine that forgets everything before each. Then it answers fifty others, and the
ten run again. No prompt is ever shown twice to an engine that remembers it.
"""

import argparse
import random
from collections.abc import Callable

from forerun import LLM, SamplingParams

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


def prompts(kind: Callable[[random.Random], str], seed: int = 0) -> list[list[dict[str, str]]]:
    dice, texts = random.Random(seed), dict[str, None]()
    while len(texts) < EARLIER + NEW:
        texts[kind(dice)] = None
    return [[{"role": "user", "content": text}] for text in texts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    params = SamplingParams(temperature=0, max_tokens=TOKENS)
    with LLM(parser.parse_args().model, speculative_model="[ngram]", max_model_len=512) as llm:
        for kind in letter, extraction:
            chats, fresh = prompts(kind), 0
            for chat in chats[EARLIER:]:
                fresh += llm.chat(chat, params, use_tqdm=False)[0].speculation.passes
                llm.reset_prefix_cache()
            llm.chat(chats[:EARLIER], params, use_tqdm=False)
            outputs = [llm.chat(chat, params, use_tqdm=False)[0] for chat in chats[EARLIER:]]
            tokens = sum(len(each.outputs[0].token_ids) for each in outputs)
            later = sum(each.speculation.passes for each in outputs)
            print(f"{kind.__name__}: {tokens} tokens in {fresh} passes, then in {later} ({later / fresh:.2f})")
            llm.reset_prefix_cache()
