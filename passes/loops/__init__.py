"""Loops: their gradients, what is taken out of them, and how their bodies are compiled."""
