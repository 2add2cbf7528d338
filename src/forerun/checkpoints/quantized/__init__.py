"""Safetensors checkpoints that are quantized already: AWQ, GPTQ, compressed-tensors, FP8 and gpt-oss's MXFP4."""
