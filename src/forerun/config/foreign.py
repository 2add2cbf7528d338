"""The settings of other APIs, which the server and the reader of prompt files both obey or refuse by name."""

from typing import Any

SYNONYMS = {
    "ebnf": "guided_grammar",
    "grammar": "guided_grammar",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "n_cmpl": "n",
    "n_predict": "max_tokens",
    "no_stop_trim": "include_stop_str_in_output",
    "num_predict": "max_tokens",
    "regex": "guided_regex",
    "repeat_penalty": "repetition_penalty",
}

GUIDED = {"guided_choice": "choice", "guided_grammar": "grammar", "guided_regex": "regex"}
"""vLLM's older names for the fields of `StructuredOutputsParams`."""

LACKED: dict[str, tuple[Any, ...]] = {
    # OpenAI
    "audio": (),
    "function_call": ("none",),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "reasoning": (),
    "reasoning_effort": (),
    "suffix": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
    # vLLM
    "allowed_token_ids": (),
    "bad_words": ([],),
    "cache_salt": (),
    "chat_template": (),
    "documents": ([],),
    "guided_whitespace_pattern": (),
    "include_reasoning": (True,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": (),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": (),
    "return_prompt_text": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "spaces_between_special_tokens": (True,),
    "structural_tag": (),
    "thinking_token_budget": (-1,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # SGLang
    "custom_logit_processor": (),
    "custom_params": ({},),
    "input_ids": (),
    "lora_path": ("",),
    "return_hidden_states": (False,),
    "return_prompt_token_ids": (False,),
    "return_routed_experts": (False,),
    "session_params": ({},),
    "stop_regex": ("", []),
    "watermark": ({"enabled": False},),
    # llama.cpp
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_indent": (0,),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "reasoning_budget": (-1,),
    "return_tokens": (False,),
    "samplers": (),
    "t_max_predict_ms": (0, -1),
    "tfs_z": (1,),
    "top_n_sigma": (0, -1),
    "typical_p": (1,),
    "xtc_probability": (0,),
    # Ollama
    "context": ([],),
    "images": ([],),
    "raw": (False,),
    "system": ("",),
    "template": ("",),
    "think": (),
    # Several
    "enable_thinking": (),
    "no_repeat_ngram_size": (0,),
    "thinking": (),
    "top_a": (0,),
}
"""Fields that would change the answer and that the server lacks, with the values at which they change nothing."""
