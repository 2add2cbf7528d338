"""GGUF, llama.cpp's format: one file that holds a model's config, tokenizer and weights."""
