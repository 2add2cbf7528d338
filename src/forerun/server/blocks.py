"""An answer as a row of blocks, each of thoughts, text or one call. The Responses and Messages APIs both send that."""

from abc import abstractmethod
from dataclasses import dataclass, field

from forerun.chat.conversation import read_arguments
from forerun.chat.parts import Arguments, CallStart, Reasoning, Text
from forerun.outputs import Update
from forerun.server.answers import Answer
from forerun.server.job import Job
from forerun.server.protocol import Json
from forerun.server.wire import event


@dataclass
class Block:
    index: int
    first: Reasoning | Text | CallStart
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False
    """The token limit, a failure or a mistake in a call has ended it."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockAnswer(Answer):
    """For one sample. The events of each block are those of `_begun`, `_grown` and `_ended`."""

    def __init__(self, job: Job) -> None:
        assert job.new_reader
        self._job = job
        self._reader = job.new_reader()
        self._blocks: list[Block] = []
        self._written = self._cached = 0
        self._last = Update(0)

    def chunks(self, index: int, update: Update) -> list[Json]:
        self._written, self._cached = self._written + len(update.token_ids), update.num_cached_tokens
        self._last = update
        events = []
        for part in self._reader.read(update):
            if not isinstance(part, Arguments) and not self._continues(part):
                events += self._end_block() if self._blocks else []
                self._blocks.append(Block(len(self._blocks), part))
                events += self._begun(self._blocks[-1])
            if not isinstance(part, CallStart):
                self._blocks[-1].pieces.append(part.text)
                events += self._grown(self._blocks[-1], part.text)
        if update.finish_reason is not None and self._blocks:
            events += self._end_block(at_limit=update.finish_reason == "length")
        return events

    def gather(self, index: int, update: Update) -> None:
        self.chunks(index, update)

    def spell(self, chunk: Json) -> bytes:
        return f"event: {chunk['type']}\n".encode() + event(chunk)

    def _end_block(self, at_limit: bool = False) -> list[Json]:
        block = self._blocks[-1]
        may_be_broken = isinstance(block.first, CallStart) and self._reader.has_broken_call
        block.is_cut = at_limit or (may_be_broken and isinstance(read_arguments(block.text), str))
        return self._ended(block)

    def _continues(self, part: Reasoning | Text | CallStart) -> bool:
        return bool(self._blocks) and not isinstance(part, CallStart) and type(self._blocks[-1].first) is type(part)

    @abstractmethod
    def _begun(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _grown(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def _ended(self, block: Block) -> list[Json]: ...
