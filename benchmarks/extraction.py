"""Writes a workload of 32 extraction prompts that share a long opening, for `forerun bench --batch-size 32`.

python benchmarks/extraction.py > extraction.jsonl
"""

import json
import random

INSTRUCTIONS = """\
You turn customers' notes into records for an order system. Answer with one JSON object on one line and nothing else.
The object has the keys name, city, item, quantity and day, in that order. Copy the name and the city as they are
written. Give the item in the plural and in lower case. Give the quantity as a number, without a unit. Give the day of
delivery as an English weekday. Ignore greetings, thanks, complaints and anything about earlier orders. Never add a key,
and never explain your answer. Here are some notes with their records."""
NOTES = [
    "Hello, this is {name} in {city}. Could you send us {quantity} {item}? We need them by {day}. Thank you!",
    "{quantity} {item} for {day}, please, to our {city} office. The last order was late. Regards, {name}",
    "Order from {name} ({city}): we have run out of {item}, so bring {quantity} more on {day} if you can.",
    "Good morning. On {day} our shop in {city} reopens and will want {quantity} {item}. Ask for {name}.",
]
FIELDS = {
    "name": ["Ana Costa", "Ben Okafor", "Chloe Martin", "Dev Patel", "Erik Lund", "Fumiko Sato", "Greta Weiss"],
    "city": ["Leeds", "Porto", "Denver", "Osaka", "Lyon", "Perth", "Graz", "Accra"],
    "item": ["desk lamps", "folding chairs", "paper towels", "water filters", "notebooks", "door mats"],
    "quantity": range(2, 200),
    "day": ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"],
}
EXAMPLES, PROMPTS = 8, 32


def main() -> None:
    draw = random.Random(0)
    records = [{key: draw.choice(values) for key, values in FIELDS.items()} for _ in range(EXAMPLES + PROMPTS)]
    notes = [draw.choice(NOTES).format(**record) for record in records]
    examples = [f"Note: {notes[place]}\nRecord: {json.dumps(records[place])}" for place in range(EXAMPLES)]
    system = "\n\n".join([INSTRUCTIONS, *examples])
    for note in notes[EXAMPLES:]:
        print(json.dumps({"task": "extraction", "system": system, "prompt": f"Note: {note}"}))


if __name__ == "__main__":
    main()
