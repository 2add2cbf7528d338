"""What does the table of recent tokens add to lookup? Replays the answers that a head was trained on.

    python benchmarks/recent_tokens.py MODEL HEAD_FOLDER

The real controller picks five guesses a pass, on a machine where those are nearly free. No model runs. The table
learns only from the text, while in an engine it also learns from rejected guesses.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.fingerprint import fingerprint
from forerun.config import SamplingParams
from forerun.drafters.head.model import head_spec
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.recent import KEPT, RecentDrafter
from forerun.ops import create_ops
from forerun.runtime.cost import PassCost
from forerun.runtime.spec import read_spec
from forerun.sampling.sampler import Sampler
from forerun.speculation.controller import Controller
from forerun.speculation.draft import Draft
from forerun.speculation.sequence import SequenceState
from forerun.speculation.verify import accepted_path
from forerun.step import Admission
from forerun.training.dataset import Dataset, Example
from forerun.training.folders import dataset_folder

GUESSES = 5


def replay(example: Example, controller: Controller, table: RecentDrafter | None) -> tuple[int, int]:
    """The answer's tokens after the first, and the passes that they take."""
    text, passes = example.tokens, 0
    admission = Admission(0, text[: example.answer + 1], example.answer, len(text), SamplingParams(), 0, 0, frozenset())
    sequence = SequenceState(admission, Sampler(admission), list(admission.tokens))
    alternatives, logprobs = example.alternatives[:, :KEPT].tolist(), example.logprobs[:, :KEPT].tolist()

    def verify(draft: Draft, start: int) -> list[int]:
        return [token for _, token in accepted_path(draft.tree, lambda node: text[start + len(draft.tree.paths[node])])]

    while sequence.room:
        draft, start = Draft(sequence, GUESSES, sequence.room - 1), len(sequence.tokens)
        controller.draft([draft], [(1, 0)], prefilling=False)
        tokens = verify(draft, start)
        for place in range(start - 1 - len(text), start - 1 + len(tokens) - len(text)) if table else ():
            table.note(text[place], list(zip(alternatives[place], logprobs[place], strict=True)))
        sequence.tokens += tokens
        controller.commit(sequence, tokens)
        passes += 1
    controller.release(sequence)
    return sequence.written - 1, passes


def tokens_a_pass(counts: Sequence[tuple[int, int]]) -> float:
    return sum(tokens for tokens, _ in counts) / sum(passes for _, passes in counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("head", type=Path, help="its folder, with the training folder still in it")
    arguments = parser.parse_args()
    checkpoint = Checkpoint.open(arguments.model)
    spec = read_spec(checkpoint)
    dataset = Dataset(dataset_folder(arguments.head), fingerprint(checkpoint), head_spec(spec).taps)
    for name, table in (("lookup", None), ("with the table", RecentDrafter(create_ops(), spec.vocab_size, 4))):
        drafters = [LookupDrafter(1, 4, 4), *([table] if table else [])]
        controller = Controller(drafters, lambda: PassCost({1: 1.0, 1 + GUESSES: 1.05, 2 + GUESSES: 3.0}))
        examples = (example for shard in dataset.shards for example in dataset.examples(shard))
        counts = [replay(each, controller, table) for each in examples if len(each.tokens) - each.answer > 8]
        halves = tokens_a_pass(counts[: len(counts) // 2]), tokens_a_pass(counts[len(counts) // 2 :])
        print(f"{name}: {halves[0]:.2f} tokens a pass, then {halves[1]:.2f}, over {sum(n for n, _ in counts):,} tokens")


if __name__ == "__main__":
    main()
