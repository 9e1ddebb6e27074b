"""What a spawned worker is sent."""

import copy
import pickle

import numpy as np
import pytest

import gradkiln as gk
from gradkiln import schedules
from gradkiln.frontend import initializers
from gradkiln.frontend.analysis import fault_info, graph_digest, parameter_info


def sent(thing):
    return pickle.loads(pickle.dumps(thing))


def assert_alike(twin, g):
    assert graph_digest.fingerprint(twin) == graph_digest.fingerprint(g)
    for name in g.parameters:
        assert parameter_info.has_stock_initializer(twin, name) == parameter_info.has_stock_initializer(
            g, name
        )
        np.testing.assert_array_equal(*(parameter_info.initial_value(each, name, 3) for each in (twin, g)))


def llama():
    g = gk.Graph()
    config = gk.models.LlamaConfig(vocabulary=11, layers=1, width=8, hidden=12, heads=2, kv_heads=1)
    g.set_outputs({"logits": gk.models.Llama(g, config)(g.input("ids", ["batch", "seq"], "int32"))})
    gk.nn.lora(g, ["q_proj"], 2, 4)
    return g


def resnet():
    g = gk.Graph()
    logits = gk.models.ResNet(g, gk.models.ResNetConfig(width=4))(g.input("x", ["batch", 3, "side", "side"]))
    g.set_outputs([logits @ g.parameter("w", [logits.shape[1], 2], initializers.xavier_uniform())])
    return g


def imported():
    torch = pytest.importorskip("torch")
    module = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.1))
    return gk.from_torch(module, (torch.ones(2, 3),))


@pytest.mark.parametrize("make", [llama, resnet, imported])
def test_a_graph_is_the_same_afterwards(make):
    g = make()
    fault_info.range_checks(g)
    assert_alike(sent(g), g)
    assert_alike(copy.deepcopy(g), g)


def test_a_deep_graph_goes_along_with_its_last_tensor():
    g = gk.Graph()
    x = g.input("x", [2])
    for _ in range(3000):
        x = g.tanh(x)
    g.set_outputs([x])
    last, twin = sent((x, g))
    assert twin.outputs[0] is last
    assert_alike(twin, g)


def test_layers_go_on_building_and_the_copy_trains_alike(any_device):
    g = gk.Graph()
    made = gk.nn.Mlp(g, "mlp", [3, 5, 2], "gelu"), g, g.input("x", [4, 3]), gk.Optimizer.adamw(0.1)
    weights = []
    for layer, graph, x, optimizer in (sent(made), made):
        graph.set_outputs([graph.mean(layer(x) ** 2)])
        session = gk.build_session(graph, device=any_device, optimizer=optimizer)
        session.step({"x": np.arange(12.0)})
        weights.append(session.read_param("mlp.0.weight"))
    np.testing.assert_array_equal(*weights)


def test_every_schedule_is_the_same_afterwards():
    simple = [
        schedules.constant(0.5, warmup=2),
        schedules.linear(9, end=0.1),
        schedules.cosine(10, warmup=2),
        schedules.polynomial(9, 2.0, 1, 0.2),
        schedules.step(3, 0.5, 1),
        schedules.exponential(0.9),
        schedules.one_cycle(11, 0.4, 10, 100),
        schedules.noam(3, 16),
    ]
    nested = [
        schedules.warmup(2, simple[1]),
        schedules.chain(iter(simple[:2]), [4]),
        schedules.product(*simple),
    ]
    for schedule in (*simple, *nested):
        assert repr(sent(schedule)) == repr(schedule)
        np.testing.assert_array_equal(sent(schedule)(np.arange(14)), schedule(np.arange(14)))
