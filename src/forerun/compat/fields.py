"""The one table of the fields that other engines and APIs have in a request.

The server and the reader of prompt files look up each field that they do not declare themselves.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Synonym:
    """Another name for one of our fields."""

    ours: str


class Lacked:
    """A field that would change the answer. It is refused, unless it has one of the `idle` values."""

    def __init__(self, *idle: Any, instead: str | None = None) -> None:
        self.idle = idle
        self.instead = instead
        """What a refusal suggests."""


class Harmless:
    """A field that only labels a request."""


FIELDS: dict[str, Synonym | Lacked | Harmless] = {
    # OpenAI
    "max_completion_tokens": Synonym("max_tokens"),
    "max_output_tokens": Synonym("max_tokens"),
    **dict.fromkeys(("client_metadata", "metadata", "prompt_cache_key", "safety_identifier"), Harmless()),
    **dict.fromkeys(("service_tier", "store", "user"), Harmless()),
    "audio": Lacked(),
    "function_call": Lacked("none"),
    "functions": Lacked([], instead="tools"),
    "modalities": Lacked(["text"]),
    "moderation": Lacked(),
    "reasoning": Lacked(instead="reasoning_effort in a chat"),
    "reasoning_effort": Lacked(),
    "suffix": Lacked(""),
    "verbosity": Lacked("medium"),
    "web_search_options": Lacked(),
    # Anthropic
    "stop_sequences": Synonym("stop"),
    # vLLM
    "allowed_token_ids": Lacked(),
    "bad_words": Lacked([]),
    "cache_salt": Lacked(),
    "chat_template": Lacked(),
    "documents": Lacked([]),
    "guided_whitespace_pattern": Lacked(),
    "include_reasoning": Lacked(True),
    "length_penalty": Lacked(1),
    "logits_processors": Lacked([]),
    "logprob_token_ids": Lacked(),
    "prompt_embeds": Lacked(),
    "prompt_logprobs": Lacked(),
    "repetition_detection": Lacked(),
    "return_prompt_text": Lacked(False),
    "return_token_ids": Lacked(False),
    "return_tokens_as_token_ids": Lacked(False),
    "spaces_between_special_tokens": Lacked(True),
    "structural_tag": Lacked(),
    "thinking_token_budget": Lacked(-1),
    "truncate_prompt_tokens": Lacked(),
    "use_beam_search": Lacked(False),
    "vllm_xargs": Lacked({}),
    "watermarking": Lacked(False),
    # SGLang
    "ebnf": Synonym("guided_grammar"),
    "min_new_tokens": Synonym("min_tokens"),
    "no_stop_trim": Synonym("include_stop_str_in_output"),
    "regex": Synonym("guided_regex"),
    "custom_logit_processor": Lacked(),
    "custom_params": Lacked({}),
    "input_ids": Lacked(),
    "lora_path": Lacked(""),
    "return_hidden_states": Lacked(False),
    "return_prompt_token_ids": Lacked(False),
    "return_routed_experts": Lacked(False),
    "session_params": Lacked({}),
    "stop_regex": Lacked("", []),
    "watermark": Lacked({"enabled": False}),
    # llama.cpp
    "grammar": Synonym("guided_grammar"),
    "n_cmpl": Synonym("n"),
    "n_predict": Synonym("max_tokens"),
    "repeat_penalty": Synonym("repetition_penalty"),
    "dry_multiplier": Lacked(0),
    "dynatemp_range": Lacked(0),
    "lora": Lacked([]),
    "min_keep": Lacked(0, 1),
    "mirostat": Lacked(0),
    "n_indent": Lacked(0),
    "n_probs": Lacked(0, instead="logprobs"),
    "post_sampling_probs": Lacked(False),
    "reasoning_budget": Lacked(-1),
    "return_tokens": Lacked(False),
    "samplers": Lacked(),
    "t_max_predict_ms": Lacked(0, -1),
    "tfs_z": Lacked(1),
    "top_n_sigma": Lacked(0, -1),
    "typical_p": Lacked(1),
    "xtc_probability": Lacked(0),
    # Ollama
    "num_predict": Synonym("max_tokens"),
    "context": Lacked([]),
    "images": Lacked([]),
    "raw": Lacked(False),
    "system": Lacked(""),
    "template": Lacked(""),
    "think": Lacked(instead="reasoning_effort in a chat"),
    # transformers
    "max_new_tokens": Synonym("max_tokens"),
    "num_return_sequences": Synonym("n"),
    "num_beams": Lacked(1),
    # Several
    "enable_thinking": Lacked(instead="reasoning_effort in a chat"),
    "no_repeat_ngram_size": Lacked(0),
    "thinking": Lacked(instead="reasoning_effort in a chat"),
    "top_a": Lacked(0),
}

SYNONYMS = {name: field.ours for name, field in FIELDS.items() if isinstance(field, Synonym)}
LACKED = {name: field for name, field in FIELDS.items() if isinstance(field, Lacked)}

GUIDED = {"guided_choice": "choice", "guided_grammar": "grammar", "guided_regex": "regex"}
"""vLLM's older names for the fields of `StructuredOutputsParams`."""

HOSTED_TOOLS = (
    *("code_interpreter", "file_search", "image_generation", "mcp", "programmatic_tool_calling", "video_read"),
    *("advisor", "code_execution", "tool_search", "web_fetch", "web_search"),
    *("bash_code_execution", "server_tool_use", "text_editor_code_execution"),
)
"""The tools that OpenAI and Anthropic host: how their types begin, and their calls' and results'."""
