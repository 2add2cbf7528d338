"""What does more training buy? Fits a head to the first tokens of a finished training, for several counts of them.

    python benchmarks/training_curve.py MODEL HEAD_FOLDER 16000 64000

Each is scored on the held-out texts that `forerun train` scored its head on.
"""

import argparse
import itertools
import math
from pathlib import Path

import torch

from forerun.checkpoints.checkpoint import Checkpoint
from forerun.checkpoints.fingerprint import fingerprint
from forerun.drafters.head.model import head_spec
from forerun.ops import create_ops
from forerun.runtime.loader import load_model
from forerun.runtime.spec import read_spec
from forerun.training.dataset import Dataset
from forerun.training.fit import Fit
from forerun.training.folders import dataset_folder
from forerun.training.frozen_target import FrozenTarget
from forerun.training.split import split_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("head", type=Path, help="its folder, with the training folder still in it")
    parser.add_argument("tokens", type=int, nargs="+")
    parser.add_argument("--epochs", type=int, default=4)
    arguments = parser.parse_args()

    checkpoint, threads = Checkpoint.open(arguments.model), torch.get_num_threads()
    target = read_spec(checkpoint)
    spec, frozen = head_spec(target), FrozenTarget(load_model(checkpoint, create_ops(), target.dtype, "int8"))
    torch.set_num_threads(threads)
    dataset = Dataset(dataset_folder(arguments.head), fingerprint(checkpoint), spec.taps)
    shards, totals = dataset.shards, list(itertools.accumulate(shard.tokens for shard in dataset.shards))
    print("tokens  first guess  within three  next level")
    held_out = split_of(dataset).held_out
    for tokens in arguments.tokens:
        dataset.shards = shards[: 1 + sum(total < tokens for total in totals)]
        fit = Fit(spec, frozen, split_of(dataset)._replace(held_out=held_out), arguments.epochs, math.inf, None)
        for _ in fit.run():
            pass
        first, within_three, second_level, _ = fit.acceptance()
        print(f"{dataset.tokens:6} {first:12.1%} {within_three:13.1%} {second_level:11.1%}", flush=True)


if __name__ == "__main__":
    main()
