"""Fused losses for distilling language models: see `fusel.torch` and `fusel.hf`."""
