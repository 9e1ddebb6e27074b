"""The graphs that generate text, made from any causal language model's."""
