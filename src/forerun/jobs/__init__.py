"""Batch jobs: each answers every row of a file, and can be stopped and run again at any time."""

from pathlib import Path

from forerun.cli.options import check_destination
from forerun.cli.turns import Asking
from forerun.config import EngineConfig, SamplingParams
from forerun.errors import InputError
from forerun.files.batches import is_batch, requests_of
from forerun.files.prompts import read_prompt_entries, rows_of
from forerun.files.templates import PromptTemplate
from forerun.jobs.openai_batch import OpenAiBatch
from forerun.jobs.rows import RowsJob
from forerun.jobs.running import run_to_the_end
from forerun.jobs.sheet import Sheet, wants_sheet


def run_job(
    config: EngineConfig,
    params: SamplingParams,
    asking: Asking,
    input: Path,
    output: Path,
    *,
    template: PromptTemplate | None,
    encoding: str | None,
    retry_failed: bool,
) -> None:
    """Give each row of `input` exactly one result in `output`."""
    entries = read_prompt_entries(input, encoding) if template is None else template.read_entries(input, encoding)
    check_destination(output, input)
    if template is None and is_batch(entries):
        if wants_sheet(output):
            raise InputError(f"{input} is in OpenAI's Batch format, whose results are JSON. Name a .jsonl --output.")
        run_to_the_end(OpenAiBatch(input, requests_of(input, entries), config, params, asking), output, retry_failed)
        return
    rows = rows_of(input, entries, copies_others=True) if template is None else template.rows_of(entries)
    job = RowsJob(input, rows, config, params, asking)
    if not wants_sheet(output):
        run_to_the_end(job, output, retry_failed)
        return
    sheet = Sheet(output, rows, entries)
    check_destination(sheet.journal, input)
    run_to_the_end(job, sheet.journal, retry_failed, sheet.write)
