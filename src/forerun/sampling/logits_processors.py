"""Bias, penalties and masks for all the rows of a pass at once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.ops.transfer import upload
from forerun.sampling.sampler import Sampler
from forerun.sampling.stages import StagedGrammar

Paths = Sequence[Sequence[int]]

_LARGEST = torch.finfo(torch.float32).max
_ELEMENTS = 1 << 22  # of logits that are worked on at once, which bounds the copies
_BITS = np.array([1 << bit for bit in range(8)], np.uint8)


class _Rows(NamedTuple):
    sampler: Sampler
    first: int
    paths: Paths


class LogitsProcessors:
    """The host collects them while the pass runs. Applying them reads nothing back, and launches nothing by the row."""

    def __init__(self) -> None:
        self._biased: list[_Rows] = []
        self._penalized: list[_Rows] = []
        self._masks: dict[int, NDArray[np.uint8]] = {}
        """By row, with a bit for each token."""
        self._stops: list[tuple[int, int]] = []
        self._suppressed: tuple[int, ...] = ()
        """The model's, and so the same for every row."""

    def add(self, sampler: Sampler, first: int, paths: Paths) -> None:
        """The rows from `first` on follow these paths. Raises GenerationError if the grammar has failed."""
        if not paths:
            return
        self._suppressed = sampler.admission.suppressed_tokens
        if sampler.admission.params.logit_bias:
            self._biased.append(_Rows(sampler, first, paths))
        if sampler.penalized:
            self._penalized.append(_Rows(sampler, first, paths))
        if (unstoppable := sampler.unstoppable) > 0:
            rows = (row for row, path in enumerate(paths, first) if len(path) < unstoppable)
            self._stops += [(row, token) for row in rows for token in sampler.admission.stop_tokens]
        if grammar := sampler.grammar:
            for row, path in enumerate(paths, first):
                allowed = grammar.allowed_after(path) if path else grammar.allowed()
                if allowed is not None:  # else any token may come, or the path breaks the grammar and is never reached
                    self._masks[row] = np.packbits(allowed, bitorder="little")
                elif isinstance(grammar, StagedGrammar) and not grammar.may_end_after(path):
                    self._stops += [(row, token) for token in sampler.admission.stop_tokens]

    def apply(self, logits: Tensor) -> None:
        """In place, and in this order."""
        if self._biased:
            _bias(logits, self._biased)
        if self._penalized:
            _penalize(logits, self._penalized)
        if self._masks:
            _mask(logits, self._masks)
        if self._stops:
            rows, tokens = upload(np.array(self._stops), logits.device).unbind(1)
            logits[rows, tokens] = logits.new_full((), -math.inf)
        if self._suppressed:
            logits.index_fill_(1, upload(np.array(self._suppressed), logits.device), -math.inf)


def _bias(logits: Tensor, parts: Sequence[_Rows]) -> None:
    places, amounts = [], []
    for sampler, first, paths in parts:
        bias = sampler.admission.params.logit_bias or {}
        rows = np.arange(first, first + len(paths))
        places.append(np.stack([rows.repeat(len(bias)), np.tile(list(bias), len(paths))]))
        amounts.append(np.tile(np.array(list(bias.values()), np.float32), len(paths)))
    where = tuple(upload(np.concatenate(places, axis=1), logits.device))
    logits[where] += upload(np.concatenate(amounts), logits.device)


def _penalize(logits: Tensor, parts: Sequence[_Rows]) -> None:
    """Each sequence gets a table of the tokens that it has seen or guessed, which the device repeats for its rows."""
    guessed = [{token for path in paths for token in path if token not in own.places} for own, _, paths in parts]
    width = max(len(part.sampler.seen) + len(new) for part, new in zip(parts, guessed, strict=True)) + 1
    depth = max(len(path) for part in parts for path in part.paths)
    # A column that no token has is -1. A count of -1 marks a token that only some paths hold.
    tokens, counts = np.full((len(parts), width), -1), np.full((len(parts), width), -1, np.float32)
    rows, penalties = [], []
    for index, ((sampler, first, paths), new) in enumerate(zip(parts, guessed, strict=True)):
        params, known, seen = sampler.admission.params, sampler.places, len(sampler.seen)
        tokens[index, :seen], counts[index, :seen] = sampler.seen, sampler.counts
        tokens[index, seen : seen + len(new)] = list(new)
        places = {token: place for place, token in enumerate(new, seen)}
        for row, path in enumerate(paths, first):
            columns = [known[token] if token in known else places[token] for token in path]
            rows.append([row, index, *columns, *[width - 1] * (depth - len(path))])
        penalties.append((params.repetition_penalty, params.frequency_penalty, params.presence_penalty))
    with np.errstate(over="ignore"):
        tables = [upload(table, logits.device) for table in (tokens, counts, np.array(penalties, np.float32))]
    for piece in upload(np.array(rows), logits.device).split(max(_ELEMENTS // width, 1)):
        _penalize_rows(logits, piece[:, :1], piece[:, 2:], *(table[piece[:, 1]] for table in tables))


def _penalize_rows(
    logits: Tensor, rows: Tensor, paths: Tensor, tokens: Tensor, counts: Tensor, penalties: Tensor
) -> None:
    repetition, frequency, presence = penalties.split(1, dim=1)
    along = torch.zeros_like(counts).scatter_add_(1, paths, counts.new_ones(paths.shape))
    used = tokens >= 0
    met, counts = used & ((counts >= 0) | (along > 0)), counts.clamp(min=0) + along
    # Unused columns repeat the first, so that it does not matter which of them is written last.
    tokens = torch.where(used, tokens, tokens[:, :1].clamp(min=0))
    old = logits[rows, tokens]
    new = torch.where(old > 0, old / repetition, old * repetition) - frequency * counts - presence * (counts > 0)
    new = torch.where(met, new.clamp(-_LARGEST, _LARGEST), old)
    logits[rows, tokens] = torch.where(used, new, new[:, :1])


def _mask(logits: Tensor, masks: dict[int, NDArray[np.uint8]]) -> None:
    device, vocabulary = logits.device, logits.shape[1]
    at_once, bits = max(_ELEMENTS // vocabulary, 1), upload(_BITS, device)
    rows, packed = (upload(np.array(list(each)), device) for each in (masks, masks.values()))
    for own, allowed in zip(rows.split(at_once), packed.split(at_once), strict=True):
        banned = (allowed[:, :, None] & bits).flatten(1)[:, :vocabulary] == 0
        logits.index_copy_(0, own, logits.index_select(0, own).masked_fill_(banned, -math.inf))
