"""Adapters and whole models, in the files of peft and transformers."""
