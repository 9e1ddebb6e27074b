"""Writing and reading Relax modules. Every pass reads one with `read` and writes one with a Builder.

An IRModule's `main` is one dataflow block. Each of its parameters is a slot (named memory that a Session
owns), and each of its results is written to a slot. A slot that is both is updated, and
its readers see the old value.

A call with several results is a tuple in Relax. Passes never see that: each item is a Value, with the call's
operator and operands. So they copy, share and drop results one by one, as they do any other value.

Relax's objects never change, so an IRModule shares with the one before it each binding that a pass only
copied. Decoding takes longer than most passes' own work, so an IRModule keeps the values that it was
written from. Their attributes and types are read back from Relax once for each distinct kind of call.
"""

from .builder import Builder
from .decoding import decode, read
from .values import IRModule, Program, Value, kernel_of, needed

__all__ = ["Builder", "IRModule", "Program", "Value", "decode", "kernel_of", "needed", "read"]
