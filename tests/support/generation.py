"""Small language models, and the text that the NumPy reference gives for them with no cache."""

import numpy as np

import gradkiln as gk

from .operators import evaluate
from .paths import STORED

WORDS = 11
# Never export it again. It is `translator` for cpu:x86-64, with a capacity of 12 and sources of up to 8.
KEPT_GENERATOR = STORED / "version-3" / "generator.gkm"


def uncached(g, prompt, text, inputs=None):
    """The logits from which each token of the text was chosen, by one pass of the NumPy reference."""
    ids = {"decoder_input_ids" if inputs else "input_ids": [prompt + text[:-1]]}
    return evaluate(g, [g.outputs["logits"]], ids | (inputs or {}), training=False)[0][0, len(prompt) - 1 :]


def assert_greedy(g, prompt, text, count, inputs=None):
    assert len(text) == count and text == uncached(g, prompt, text, inputs).argmax(-1).tolist()


def tiny(make_logits, inputs=("batch", "seq")):
    g = gk.Graph()
    x = gk.nn.Embedding(g, "table", 6, 6)(g.input("input_ids", inputs, "int32"))
    g.set_outputs({"logits": make_logits(g, x)})
    return g


def translator():
    """An encoder and a decoder, whose attention has a learned bias by distance."""
    g = gk.Graph()

    def weight(name, *shape):
        return g.parameter(name, shape, 1.5 * np.sin(np.arange(np.prod(shape)) ** 2 + len(name)))

    def heads(x):
        return g.transpose(g.reshape(x, (*x.shape[:2], 2, 4)), (0, 2, 1, 3))

    table = weight("table", WORDS, 8)
    source = heads(g.embedding(g.input("input_ids", ["batch", "source"], "int32"), table))
    memory = g.attention(source, source, g.rope(source))
    x = heads(g.embedding(g.input("decoder_input_ids", ["batch", "seq"], "int32"), table))
    behind = g._iota(x.shape[2], 1) - g._iota(x.shape[2])
    bias = g.transpose(g.embedding(g.minimum(g.abs(behind), 4), weight("bias", 5, 2)), (2, 0, 1))
    x = g.rope(x) + g.attention(x, x, x, bias=g.where(behind < 0, -3e38, bias))
    x = g.transpose(x + 3 * g.attention(x, memory, memory), (0, 2, 1, 3))
    g.set_outputs({"logits": g.reshape(x, (*x.shape[:2], 8)) @ weight("head", 8, WORDS)})
    return g
