"""Fused losses for distilling language models. `fusel.torch` has them for PyTorch."""
