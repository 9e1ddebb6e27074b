"""Trains on tensors of just over 2^31 elements, and holds the numbers against NumPy. It takes under 10 GB.

python -m tests.long.large_tensors --device cpu
"""

import argparse

import numpy as np

import gradkiln as gk
from gradkiln.ir.dtypes import rounded

ROWS, CLASSES, WIDTH = 66_001, 32_771, 16
# Rows are drawn from so few that the reference is quick.
KINDS = 101


def whole_logits(device):
    """The root makes each row's gradient need every row's loss, so the logits cannot be cut."""
    rng = np.random.default_rng(0)
    # Sixteenths make the logits exact in float32, so that both sides round them to the same halves.
    table, weights = (np.round(rng.normal(0, 10, (n, WIDTH))) / 16 for n in (KINDS, CLASSES))
    kinds, labels = rng.integers(KINDS, size=ROWS), rng.integers(CLASSES, size=ROWS)
    g = gk.Graph()
    logits = g.matmul_bt(
        g.parameter("x", [ROWS, WIDTH], init=table[kinds]),
        g.parameter("w", init=weights, shape=weights.shape),
    )
    losses = g.cross_entropy_loss(logits, g.input("labels", [ROWS], dtype="int32"), reduction="none")
    g.set_outputs([g.sqrt(g.sum(losses)), losses])
    optimizer = gk.Optimizer.sgd(1000.0)
    session, report = gk.build_session_with_report(g, device=device, precision="bf16", optimizer=optimizer)
    assert "logits-in-pieces" not in report.rules_fired
    with session:
        session.step({"labels": labels})
        found, x, w = session.read_output(1), session.read_param("x"), session.read_param("w")

    scores = rounded(table @ weights.T, "bfloat16").astype("float64")
    totals = np.exp(scores).sum(1)
    shares, wanted = np.exp(scores) / totals[:, None], np.log(totals)[kinds] - scores[kinds, labels]
    rate = 1000 * 0.5 / np.sqrt(wanted.sum())
    to_w = shares.T @ (table * np.bincount(kinds)[:, None])
    np.subtract.at(to_w, labels, table[kinds])
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-4)
    np.testing.assert_allclose(
        (table[kinds] - x) / rate, (shares @ weights)[kinds] - weights[labels], atol=0.02
    )
    np.testing.assert_allclose((weights - w) / rate, to_w, rtol=0.01, atol=0.05)


def dropout(device):
    """Each row keeps half of its elements, and the rows past 2^31 are no copy of the first."""
    width, rows = 2**15, 2**16 + 500
    g = gk.Graph()
    kept = g.sum(g.dropout(g.broadcast_to(g.parameter("one", [], init=1.0), [rows, width]), 0.5), 1) / 2
    g.set_outputs([g.mean(kept), kept])
    with gk.build_session(g, device=device, optimizer=gk.Optimizer.sgd(0.0)) as session:
        session.step({})
        deviations = (session.read_output(1) - width / 2) / np.sqrt(width / 4)
    first, past = deviations[:500], deviations[2**16 :]
    assert np.abs(deviations).max() < 6 and 0.85 < past.std() < 1.15 and abs(np.mean(first * past)) < 0.2


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    for check in whole_logits, dropout:
        check(parser.parse_args().device)
        print(f"{check.__name__}: ok")
