"""Quantized checkpoints as ordinary transformers models."""
