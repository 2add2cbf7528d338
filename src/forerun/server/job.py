"""A request of any route, in the form that the engine takes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from forerun.chat.answer import AnswerReader
from forerun.config import SamplingParams
from forerun.config.scope import Scope
from forerun.config.structural_tags import StructuralTags
from forerun.errors import InputError
from forerun.outputs import Update
from forerun.server.errors import ApiError

if TYPE_CHECKING:
    from forerun.engine import Engine, Request


@dataclass(frozen=True)
class Job:
    """Prompts that share their settings. Choice i is sample i % n of prompt i // n."""

    prompts: list[list[int]]
    params: SamplingParams
    scope: Scope
    echoes: list[str] | None = None
    """The prompts' texts, if the answers begin with them."""
    new_reader: Callable[[], AnswerReader] | None = None
    """A chat has one."""
    structural_tags: StructuralTags | None = None
    compiled: Sequence[object] = ()
    """A chat's grammars. While they are held, the engine need not compile them again."""

    @property
    def samples(self) -> int:
        return len(self.prompts) * self.params.n

    def requests(self, engine: "Engine", on_update: Callable[[int, Update], None]) -> list["Request"]:
        """One for each prompt, checked but not started. `on_update` gets each update with its choice's index."""

        def deliver(place: int, update: Update) -> None:
            on_update(place * self.params.n + update.index, update)

        requests = []
        for place, prompt in enumerate(self.prompts):
            with naming_prompt(place, len(self.prompts)):
                callback = partial(deliver, place)
                requests.append(
                    engine.prepare(
                        prompt, self.params, callback, structural_tags=self.structural_tags, scope=self.scope
                    )
                )
        return requests

    def failure(self, update: Update) -> ApiError:
        """What the client is told of a sample that failed while the engine lives."""
        # A schema or min_tokens can leave no token to write. That shows only on the way, and a retry would not help.
        is_held = self.params.constraint is not None or (self.structural_tags and self.structural_tags.triggers)
        status = 400 if is_held or self.params.min_tokens else 500
        return ApiError(status, update.error or "Generation failed.", code="generation_failed")


@contextmanager
def naming_prompt(place: int, count: int) -> Iterator[None]:
    """Say which prompt a refusal is about, if the request has several."""
    try:
        yield
    except InputError as error:
        raise (error if count == 1 else type(error)(f"prompt[{place}]: {error}")) from None
