"""What `forerun COMMAND --help` shows: examples first, then the flags in groups."""

import re
from typing import Any

from typer.core import TyperCommand

from forerun.config import EngineConfig, SamplingParams, StructuredOutputsParams
from forerun.config.validation import documented

_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
EXAMPLES = {
    "generate": [f'{_MODEL} "Why is the sky blue?"', f"{_MODEL} --input in.csv --output out.csv"],
    "chat": [f"{_MODEL} --temperature 0.7", "--url http://127.0.0.1:8000"],
    "serve": [f"{_MODEL} --port 8000", f"{_MODEL} sentence-transformers/all-MiniLM-L6-v2"],
    "pull": [_MODEL, "bartowski/SmolLM2-1.7B-Instruct-GGUF:Q4_K_M"],
    "list": ["--download-dir /srv/models"],
    "rm": [_MODEL, "--unused"],
    "train": [f"{_MODEL} --minutes 30"],
    "bench": [_MODEL],
    "plan": ["bench.json --tokens-per-day 20M --price-per-hour 0.08"],
    "doctor": ["--time llama-3-8b"],
}

_OWN = "Options"
_GROUPS = {
    "Access": "api_key|one_user_per_key|allow_credentials|allowed_.*|ssl_.*|root_path",
    "Sampling": "|".join([*documented(SamplingParams).keys() - {"json_schema"}, ".*generation_config"]),
    "Structured output": "|".join([*documented(StructuredOutputsParams), "json_schema"]),
    "Chat template": ".*chat_template.*|allow_control_tokens|.*_parser",
    "Model": "revision|tokenizer.*|hf_.*|download_dir|dtype|quantization|load_format|lora_.*|max_model_len",
    "Speculation": ".*speculative_.*",
    "Learning": "learn|learn_.*",
    "Hardware and memory": "|".join([*documented(EngineConfig), "memory_gb", "idle_timeout"]),
}
"""Each heading, with a pattern for the names of its flags. A flag goes under the first that matches."""


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        if examples := EXAMPLES.get(self.name or ""):
            with formatter.section("Examples" if examples[1:] else "Example"):
                formatter.write("".join(f"  forerun {self.name} {example}\n" for example in examples))
        rows: dict[str, list[tuple[str, str]]] = {heading: [] for heading in ("Arguments", _OWN, *_GROUPS)}
        for parameter in self.get_params(ctx):
            if row := parameter.get_help_record(ctx):
                is_argument = parameter.param_type_name == "argument"
                rows["Arguments" if is_argument else _heading(parameter.name or "")].append(row)
        for heading in filter(rows.get, rows):
            with formatter.section(heading):
                formatter.write_dl(rows[heading])


def _heading(name: str) -> str:
    return next((heading for heading, pattern in _GROUPS.items() if re.fullmatch(pattern, name)), _OWN)
