"""A request that has passed its checks."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from forerun.outputs import Update
from forerun.step import Admission

logger = logging.getLogger("forerun.engine")


@dataclass(eq=False)
class Request:
    """The handle that `Engine.submit` returns."""

    admissions: list[Admission]
    """One for each sample."""
    _on_update: Callable[[Update], None] | None
    _on_abort: Callable[["Request"], None]
    _ended: set[int] = field(default_factory=set, init=False)
    """The samples whose last update the callback has taken."""

    def abort(self) -> None:
        """From any thread, any number of times. Within a step, its unfinished samples end with "abort"."""
        self._on_abort(self)

    def deliver(self, update: Update) -> None:
        """Call back. If the callback raises, the request's work stops and each open sample ends with "error"."""
        if (on_update := self._on_update) is None:
            return
        try:
            on_update(update)
        except BaseException as error:  # Even SystemExit, which would end the thread that all requests share.
            logger.exception("A request failed because its callback raised.")
            self._on_update = None
            self.abort()
            cause = f"The answer could not be read: {type(error).__name__}: {error}"
            # This sample first: the callback may have noted its end, and must not see the request end twice.
            done = {*self._ended, update.index}
            others = [index for index in range(len(self.admissions)) if index not in done]
            for index in (update.index, *others):
                with suppress(BaseException):
                    on_update(Update(index, finish_reason="error", error=cause))
        else:
            if update.finish_reason is not None:
                self._ended.add(update.index)
