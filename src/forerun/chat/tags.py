"""The tags with which models frame their reasoning and their calls."""

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"

OTHER_CALL_OPENERS = ("<|tool_call|>", "<|python_tag|>", "[TOOL_CALLS]")
"""Granite's, Llama 3's and Mistral's. A model that has one as a token may write it, whatever its prompt asks for."""
