"""Initial values are the same whichever thread draws them."""

import functools
import threading

import numpy as np

import gradkiln as gk
from gradkiln.frontend import initializers
from gradkiln.ir.types import TensorType
from gradkiln.train.build import initial_values


def test_stock_initializers_share_threads_and_a_users_run_in_order(monkeypatch):
    monkeypatch.setattr(initial_values, "_MOST_AHEAD", 200_000)
    g, calls, shape = gk.Graph(), [], (300, 301)

    @functools.wraps(initializers.normal())
    def own(generator, shape):
        calls.append(threading.current_thread())
        return np.full(shape, len(calls))

    for n in range(5):
        g.parameter(f"stock{n}", shape, init=initializers.normal(2.0))
        g.parameter(f"own{n}", shape, init=own)
    g.parameter("unset", shape)
    types = dict.fromkeys(g.parameters, TensorType(shape))
    found = dict(initial_values.initial_values(g, types, 3, {}, lambda: calls.append("meanwhile")))
    assert len(found) == 10 and calls == [*[threading.current_thread()] * 5, "meanwhile"]
    for n in range(5):
        wanted = initializers.generator_for(f"stock{n}", 3).standard_normal(shape, np.float32) * 2
        np.testing.assert_array_equal(found[f"stock{n}"], wanted)
        np.testing.assert_array_equal(found[f"own{n}"], n + 1)
