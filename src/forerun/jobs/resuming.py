"""Decides which of the records in a job's output stay, and refuses to mix the answers of two jobs."""

import logging
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from pathlib import Path

from forerun.chat.asking import Asking
from forerun.compat.rows import FOREIGN_SETTINGS
from forerun.config import EngineConfig
from forerun.errors import InputError
from forerun.files import Row
from forerun.jobs.fingerprints import Command, Fingerprint, Origin, token_limit
from forerun.jobs.format import Format, Outcome
from forerun.jobs.journal import Journal
from forerun.jobs.model_files import ModelFiles
from forerun.jobs.older import OlderAnswers

logger = logging.getLogger("forerun.jobs")

_CHANGES = {
    "row": "that row",
    "model": "the model",
    "template": "its template",
    "flags": "a flag that shapes the text",
    "verification": "the verification of guesses",
    "weights": "the model's weights",
    "adapter": "the adapter",
    "config": "the model's config or tokenizer",
}
"""How a refusal names each field of `Asked` and `ModelFiles`."""


class Resumption:
    """Compares a journal with the command. It changes nothing, and raises `InputError` for another job's answers."""

    def __init__(
        self,
        journal: Journal,
        format: Format,
        rows: Sequence[Row],
        config: EngineConfig,
        asking: Asking,
        retry_failed: bool,
    ) -> None:
        self._output, self._format, self._config = journal.path, format, config
        self._command = Command(config, asking)
        self._rows = {str(row.id): row for row in rows}
        self._first_scheme: list[Row] = []
        self.upgrades: dict[str, Fingerprint] = {}
        """For records of older schemes that could not be recognized once the truncated ones are gone."""
        stored = {key: Fingerprint.parse(outcome.fingerprint) for key, outcome in journal.outcomes.items()}
        stored |= self._recognize_older([journal.outcomes[key] for key in stored if not stored[key]], asking)

        self.forget = {key for key in stored if self._runs_again(journal.outcomes[key], stored[key], retry_failed)}
        """The ids whose records are to be dropped."""
        self.total = len(rows)
        self.left = [row for key, row in self._rows.items() if key not in stored or key in self.forget]
        self._answers = {key: each for key, each in stored.items() if each and not journal.outcomes[key].error}
        self.origin = self._origin()
        # A finished job neither loads nor fetches a hub's model.
        if self.left or Path(config.model).exists():
            self._check_files()

    def fingerprint(self, row: Row) -> Fingerprint:
        """Of an answer that is written now."""
        settings, command = self._format.settings_of(row), self._command
        return Fingerprint(command.asked(settings), self._files, token_limit(settings, command.max_tokens), self.origin)

    def tell_of_older_answers(self) -> None:
        """Say how the answers of Forerun 0.1 may differ from those to come."""
        if not self.origin.older:
            return
        from forerun.checkpoints.corrections import tokenization_was_corrected  # they import torch
        from forerun.checkpoints.speculators import open_target

        began = "Forerun 0.1 began this job"
        logger.info("%s, so it keeps that release's defaults for sampling and thinking.", began)
        if tokenization_was_corrected(open_target(self._config)[1]):
            logger.warning("%s. This model's tokenization has been corrected since, so answers may differ.", began)
        if self._first_scheme and self._config.chat_template is not None:
            logger.warning("%s, so an edit of the template may go unnoticed.", began)
        if ignored := [name for name in FOREIGN_SETTINGS if any(name in row.request for row in self._first_scheme)]:
            logger.warning("%s, and its answers ignored %s.", began, ", ".join(ignored))

    @cached_property
    def _files(self) -> ModelFiles:
        return ModelFiles.of(self._config)

    def _recognize_older(self, outcomes: Sequence[Outcome], asking: Asking) -> dict[str, Fingerprint]:
        """The fingerprints that those of the records which belong to this job would have today."""
        answered = [(self._rows[each.key], each) for each in outcomes if each.key in self._rows]
        if not answered:
            return {}
        answered.sort(key=lambda pair: pair[1].error is not None)  # a failed row may have been mended
        older = OlderAnswers(self._command, self._config, asking, answered)
        # They hold no date. The last of them was written on the day when the file was.
        origin = Origin(self._pinned_day or date.fromtimestamp(self._output.stat().st_mtime), older=True)
        found = {}
        for row, outcome in answered:
            if scheme := older.scheme_of(row, outcome):
                settings = self._format.settings_of(row)
                limit = token_limit(settings, older.max_tokens)
                found[outcome.key] = Fingerprint(self._command.asked(settings), None, limit, origin)
                self._first_scheme += [row] * (scheme == 1)
        if older.max_tokens != self._command.max_tokens:
            self.upgrades = found
        return found

    def _runs_again(self, outcome: Outcome, stored: Fingerprint | None, retry_failed: bool) -> bool:
        key, failed = outcome.key, outcome.error is not None
        if key not in self._rows or stored is None:
            if failed:
                return True
            unknown = "that row, the model, its template or a flag has changed since"
            raise self._refusal(key, unknown if key in self._rows else "the input has no such row")
        settings = self._format.settings_of(self._rows[key])
        asked, limit = self._command.asked(settings), token_limit(settings, self._command.max_tokens)
        if failed:
            return retry_failed or (asked, limit) != (stored.asked, stored.max_tokens)
        self._require_same(key, stored.asked._asdict(), asked._asdict())
        if limit == stored.max_tokens:
            return False
        # Without a limit of the user's, the answer was bounded by the model's own or by the context.
        if limit is not None and limit < (stored.max_tokens or outcome.longest):
            raise self._refusal(key, "its max_tokens has been lowered since")
        return outcome.truncated

    @property
    def _pinned_day(self) -> date | None:
        pinned = self._config.chat_template_date
        return None if pinned is None else date.fromisoformat(pinned)

    def _origin(self) -> Origin:
        # Answers whose files are known have a stored origin. That of the others is only inferred.
        for key, answer in sorted(self._answers.items(), key=lambda item: item[1].files is None)[:1]:
            if self._pinned_day not in (None, answer.origin.day):
                raise self._refusal(key, f"it was written with the --chat-template-date {answer.origin.day}")
            return answer.origin
        return Origin(self._pinned_day or date.today())

    def _check_files(self) -> None:
        for key, answer in self._answers.items():
            if answer.files is not None and answer.files != self._files:
                self._require_same(key, answer.files._asdict(), self._files._asdict())

    def _require_same(self, key: str, then: Mapping[str, str], now: Mapping[str, str]) -> None:
        if changes := [_CHANGES[name] for name in now if now[name] != then[name]]:
            raise self._refusal(key, f"{' and '.join(changes)} changed since")

    def _refusal(self, key: str, cause: str) -> InputError:
        return InputError(
            f"{self._output} holds an answer for the id {key}, but {cause}. So as not to mix two jobs, it is left as "
            "it is. Undo the change, remove that record, or name another --output."
        )
