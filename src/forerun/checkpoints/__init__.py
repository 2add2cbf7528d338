"""A model's files: the hub and folders, safetensors, and LoRA adapters."""
