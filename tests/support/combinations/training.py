"""One rank's part in a draw. It trains, resumes and exports, and notes what it sees for the comparison."""

import contextlib
from unittest import mock

import numpy as np

import gradkiln as gk
from gradkiln.passes.plan import skipping
from gradkiln.passes.shaping import split_logits
from gradkiln.passes.training import remake_operands
from gradkiln.train.distributed import job

from ..libraries import Library
from .draws import BOUNDS, EMULATED
from .model import graph_of, optimizer_of


@contextlib.contextmanager
def _as_if_large():
    with (
        mock.patch.multiple(split_logits, LEAST_BYTES=0, MOST_BYTES=1, LEAST_ROWS=32, TILE_ROWS=8),
        mock.patch.object(remake_operands, "LEAST_ELEMENTS", 0),
        mock.patch.object(skipping, "LEAST_ELEMENTS", 0),
    ):
        yield


def _keywords(draw):
    bounds = BOUNDS if draw.sizes == "bounds" else "exact"
    return {
        "device": draw.device,
        "precision": draw.precision,
        "bounds": bounds,
        "seed": draw.seed,
        "tuning": False,
    }


def _graph(draw, with_logits=True):
    """A rank imports PyTorch only if it needs it."""
    if draw.source == "graph":
        return graph_of(draw, with_logits)
    from . import module

    return module.graph_of(draw, with_logits)


def _built(draw, folder):
    if draw.is_script:
        from .own_loop import Script

        return Script(draw)
    g, plans = _graph(draw, with_logits=not draw.large), folder / f"plans{job.current().rank}"
    learner = gk.Learner(g, optimizer_of(draw), recompute=draw.recompute, cache=plans, **_keywords(draw))
    if draw.ranks == "sharded":
        assert learner.grad_sharded()
    return learner.session()


def _weights(session, label):
    return {f"{label}/{name}": session.read_param(name) for name in session.param_names()}


def _steps(draw, session, steps, label):
    seen = {}
    for step in steps:
        session.step(draw.batch(step, job.current().rank))
        for name in draw.outputs:
            seen[f"{label}outputs {step}/{name}"] = session.read_output(name)
        seen |= _weights(session, f"{label}weights {step + 1}")
    return seen


def _inferred(draw, session, folder):
    names, given = ["logits", *["routed"] * draw.experts], {"ids": draw.batch(draw.steps, 0)["ids"]}
    sizes = {} if draw.sizes == "fixed" else dict(zip(BOUNDS, draw.last_shape, strict=True))
    if draw.is_script and (draw.large or draw.export):
        session = gk.build_inference_session(session.graph(), **_keywords(draw))
    elif draw.large:
        session = gk.build_inference_session(_graph(draw), share=session, **_keywords(draw))
    if not draw.export:
        return dict(zip(names, session.run(given, names), strict=True))
    served = {"sizes": {name: [size] for name, size in sizes.items()} or None, "bounds": "exact"}
    if draw.sizes == "bounds" and not draw.experts:
        served = {"sizes": {"batch": [2]}, "bounds": {"seq": BOUNDS["seq"]}}
    if draw.export == "module":
        gk.export(session, folder / "model.gkm", names, **served)
        with gk.load(folder / "model.gkm") as module:
            return dict(zip(names, module.run(given), strict=True))
    # Vulkan has no libraries, and CUDA's call the driver.
    target = None if draw.device.startswith("cuda") and not EMULATED else "cpu"
    gk.export(session, folder / "libmodel.so", names, **served, target=target, format="so")
    with contextlib.closing(Library(folder / "libmodel.so")) as library:
        # A graph of fixed sizes has a batch too, if its rows stay apart.
        status, flat = library.run(sizes or dict.fromkeys(library.names("size"), draw.last_shape[0]), given)
    assert status == 0, f"the library gave the status {status}"
    return {name: x.reshape(*draw.last_shape, -1) for name, x in zip(names, flat, strict=True)}


def observed(draw, folder):
    """Arrays by "label/name"."""
    with _as_if_large() if draw.large else contextlib.nullcontext():
        return _observed(draw, folder)


def _observed(draw, folder):
    with _built(draw, folder) as session:
        random = np.random.default_rng(draw.seed)
        for name in session.param_names():
            # As zeros, they would leave the other factor without a gradient.
            if ".lora_B." in name:
                session.set_parameter(name, random.normal(0, 0.1, session.read_param(name).shape))
        seen = _weights(session, "weights 0") | _steps(draw, session, range(draw.saved_after), "")
        if draw.resume:
            session.save_checkpoint(folder / "saved", frozen=draw.resume == "whole")
        later = range(draw.saved_after, draw.steps)
        seen |= _steps(draw, session, later, "")
        if job.current().leads and draw.infers:
            seen |= {f"inferred/{name}": x for name, x in _inferred(draw, session, folder).items()}
    if draw.resume:
        with _built(draw, folder) as session:
            for name in session.param_names() * (draw.resume == "whole"):
                session.set_parameter(name, -session.read_param(name))
            session.load_checkpoint(folder / "saved")
            seen |= _steps(draw, session, later, "resumed ")
    return seen
