"""NCCL in one process. test_two_ranks.py and test_failures.py run it among several."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.cuda.runtime import nccl
from gradkiln.passes.distributed import buckets
from gradkiln.train.distributed import job, transport, turns
from gradkiln.train.distributed.ranks import Ranks

from support.nccl import LOOPBACK, needed

WIDTH, LAYERS, RATE = 512, 4, 0.05


class Twins(Ranks):
    """Rank 0 of two. The other says the same, or else what is in `answers`."""

    size = 2

    carrier = "MPI"

    def __init__(self, *answers):
        self.answers = list(answers)

    def meet(self, what, number=0):
        return self.collect(what, number)

    def collect(self, what, value):
        return [value, self.answers.pop(0) if self.answers else value]


@pytest.fixture
def cards(monkeypatch):
    monkeypatch.delenv(transport.SWITCH, raising=False)
    monkeypatch.setattr(nccl, "card_of", lambda device: "one")
    nccl._library.cache_clear()


@pytest.mark.parametrize(
    ("names", "other", "how"),
    [
        (["cuda:0", "cpu"], None, "over MPI, through the host's memory"),
        (["cuda:0", "cuda:1"], ["", "one"], "since some share a card"),
        (["cuda:0", "cuda:0"], ["off", "two"], "since GRADKILN_NCCL is off"),
    ],
)
def test_all_go_through_mpi_unless_each_has_its_own_card(cards, names, other, how):
    assert transport.choose_exchanger(Twins(other), None, names)[1].endswith(how)


def test_a_missing_library_gets_the_install_command_and_a_wrong_switch_is_refused(
    cards, monkeypatch, tmp_path
):
    monkeypatch.setattr(nccl, "_path", lambda: str(tmp_path / "libnccl.so.2"))
    with pytest.raises(gk.DeviceError, match=r"on rank 0, .*pip install nvidia-nccl-cu1.*GRADKILN_NCCL=off"):
        transport.choose_exchanger(Twins(["", "two"]), None, ["cuda:0"] * 2)
    with pytest.raises(gk.InputError, match="can only be 'off', but is 'no'"):
        transport.choose_exchanger(Twins(["no", "two"]), None, ["cuda:0"] * 2)


def test_an_old_library_is_refused(cards, monkeypatch):
    old = SimpleNamespace(ncclGetVersion=lambda code: code.__setitem__(0, 2804))
    monkeypatch.setattr(ctypes, "CDLL", lambda path: old)
    with pytest.raises(gk.DeviceError, match=r"NCCL is 2\.8\.4, but must be 2\.27\.0 or later"):
        nccl.version()


def test_a_recording_serves_one_combination_of_the_ranks_plans_while_all_remember_it(monkeypatch):
    monkeypatch.setattr(turns, "_REMEMBERED", 2)
    done, others = [], [5, 5, 5, 6, 5, 0, 6, 7, 5, 5]
    seat = turns.Turns(Twins(*others)).seat([])

    def record():
        done.append("record")
        return lambda: done.append("replay")

    for _ in others:
        seat.run(lambda: done.append("parts"), record)
        done.append("|")
    assert " ".join(done) == (
        "parts | record replay | replay | parts | replay | parts | record replay | "
        "parts | parts | record replay |"
    )


@pytest.fixture
def doubling(need, monkeypatch):
    """The real NCCL with one rank, whose plain sum in place would do nothing. This one doubles each term."""
    needed(need)
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    library, queued = nccl._library(), []

    class Doubling(nccl.Communicator):
        def __init__(self, device, identity, rank, size):
            super().__init__(device, identity, 0, 1)
            operator, two, on_host = ctypes.c_int(), ctypes.c_float(2), 1
            arguments = ctypes.byref(operator), ctypes.byref(two), nccl._FLOAT32, on_host, self._handle
            assert library.ncclRedOpCreatePreMulSum(*arguments) == 0
            monkeypatch.setattr(nccl, "_SUM", operator.value)

        def queue(self, *arguments):
            queued.append(arguments[-1])
            super().queue(*arguments)

    ranks = Twins()
    monkeypatch.setattr(nccl, "Communicator", Doubling)
    monkeypatch.setattr(transport, "_connect", transport._connect.__wrapped__)
    monkeypatch.setattr(nccl, "card_of", lambda device: ranks.answers.append(["", "two"]) or "one")
    monkeypatch.setattr(job, "current", lambda: ranks)
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 4 * WIDTH * WIDTH + 1024)
    return queued


def _session():
    g = gk.Graph()
    h = g.input("x", [64, WIDTH])
    random = np.random.default_rng(0)
    weights = [random.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)) for _ in range(LAYERS)]
    for n, weight in enumerate(weights):
        h = g.tanh(h @ g.parameter(f"w{n}", weight.shape, init=weight))
    g.set_outputs([g.sum(h * h) / 100])
    return gk.build_session(g, device="cuda", optimizer=gk.Optimizer.sgd(RATE)), weights


def test_nccl_runs_inside_the_captured_step(doubling):
    session, weights = _session()
    for step in range(8):
        layers = [np.random.default_rng(step).normal(size=(64, WIDTH))]
        session.step({"x": layers[0]})
        for weight in weights:
            layers.append(np.tanh(layers[-1] @ weight))
        assert session.read_loss() == pytest.approx(2 * np.sum(layers[-1] ** 2) / 100, rel=1e-5)
        back = 2 * 2 * layers[-1] / 100
        for n in reversed(range(LAYERS)):
            inner = back * (1 - layers[n + 1] ** 2)
            back = inner @ weights[n].T
            weights[n] = weights[n] - RATE * layers[n].T @ inner
    for n, weight in enumerate(weights):
        np.testing.assert_allclose(session.read_param(f"w{n}"), weight, atol=1e-6)
    # It was called for the first step and for the capture, and not for the last six steps.
    assert [stream is None for stream in doubling] == [True] * LAYERS + [False] * LAYERS


def test_its_nodes_are_a_chain_beside_the_backward_pass_with_no_programmatic_edge(doubling, monkeypatch):
    from gradkiln.backends.cuda.runtime import graph
    from gradkiln.backends.cuda.runtime.driver import checked, cu

    found, capture = SimpleNamespace(), graph.capture_steps

    def noting(made, calls, nodes, edges):
        left = capture(made, calls, nodes, edges)
        if any(node is None for node in nodes):
            found.own = {int(node) for node in nodes if node is not None}
            count = checked(cu.cuGraphGetNodes(made))[-1]
            kernel = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL
            every = checked(cu.cuGraphGetNodes(made, count))[0]
            found.theirs = {int(n) for n in every if checked(cu.cuGraphNodeGetType(n)) == kernel} - found.own
            sources, targets, data, _ = checked(
                cu.cuGraphGetEdges(made, checked(cu.cuGraphGetEdges(made))[-1])
            )
            found.kinds = {(each.type, each.from_port) for each in data}
            pairs = [*zip(sources, targets, strict=True), *((nodes[a], nodes[b]) for a, b in left)]
            found.edges = [(int(a), int(b)) for a, b in pairs]
        return left

    def ancestors(node):
        return {x for a, b in found.edges if b == node for x in (a, *ancestors(a))}

    monkeypatch.setattr(graph, "capture_steps", noting)
    session, _ = _session()
    for _ in range(2):
        session.step({"x": np.zeros((64, WIDTH))})
    session.wait()
    assert len(found.kinds) == 1 and not any(*found.kinds)
    chain = sorted(map(ancestors, found.theirs), key=len)
    assert [len(each & found.theirs) for each in chain] == list(range(LAYERS))
    waited_for = [len(each & found.own) for each in chain]
    assert waited_for == sorted(set(waited_for))
    # No kernel that a later bucket needs waits for an earlier bucket.
    assert not any(ancestors(kernel) & found.theirs for kernel in chain[-1] & found.own)
