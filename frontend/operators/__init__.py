"""The Graph methods, a file for each group. Each expands to primitives of the operator table.

A group extends Recorder alone, and Graph joins them. A method that uses another group takes `self: "Graph"`.
"""
