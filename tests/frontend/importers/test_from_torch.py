import importlib.util
import math

import numpy as np
import pytest

import gradkiln as gk

from support.operators import assert_close

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from benchmarks.common.torch_resnet import ResNet
from support.importers import (
    Lambda,
    assert_evaluates_alike,
    assert_trains_alike,
    evaluated,
    exported,
    methods_used,
    randomised,
)
from support.torch_cases import CORRECTED, OTHERS


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_operators_and_their_gradients():
    def every(m, x, ids):
        return {name: case(x * m.gain, ids, m) for name, case in (CORRECTED | OTHERS).items()}

    module = Lambda(
        every, gain=nn.Parameter(torch.rand(4, 5, 7) + 0.5), table=nn.Parameter(torch.randn(4, 6))
    )
    inputs = torch.randn(3, 4, 5, 7), torch.randint(0, 4, (3, 5))
    g = gk.from_torch(module, inputs, named_sizes={})
    assert_evaluates_alike(g, module, inputs)
    assert_trains_alike(g, module, inputs)


def test_a_resnet_through_both_doors(tmp_path):
    module, images = randomised(ResNet(widths=(3, 5), blocks=1, classes=4)).eval(), torch.randn(3, 3, 17, 19)
    graphs = [gk.from_torch(module, images[:1])]
    assert not module.training and list(graphs[0].parameters) == [
        name
        for name in (*dict(module.named_parameters()), *dict(module.named_buffers()))
        if "tracked" not in name
    ]
    if all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        options = {"dynamic_shapes": ({0: "batch"},), "optimize": False}
        graphs.append(gk.load_onnx(exported(module, (images[:2],), tmp_path / "m.onnx", **options)))
    for g in graphs:
        assert g.inputs["x"].shape == ("batch", 3, 17, 19)
        assert {"conv2d", "batch_norm", "max_pool_2d"} <= methods_used(g)
        assert_evaluates_alike(g, module, [images[:1]])
        for name, pair in assert_trains_alike(g, module, [images]).items():
            assert_close(*pair, 1e-5, name)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places, self.head = (
            nn.Embedding(11, 8),
            nn.Embedding(9, 8),
            nn.Linear(8, 11, bias=False),
        )
        self.head.weight = self.tokens.weight
        self.layer = nn.TransformerEncoderLayer(8, 2, 12, 0.0, "gelu", batch_first=True)
        self.layer.linear1.bias.requires_grad = False
        setattr(self, 'éch "elle"', nn.Parameter(torch.ones(())))

    def forward(self, ids, hidden, unused=None):
        h = self.layer(self.tokens(ids) + self.places.weight[: ids.shape[1]], src_key_padding_mask=hidden)
        return {"1st logits": self.head(h) * getattr(self, 'éch "elle"'), "cache": None}


def test_a_transformer_with_tied_weights():
    def inputs(batch, seq):
        return torch.randint(0, 11, (batch, seq)), torch.arange(seq) > torch.randint(0, seq, (batch, 1))

    module, axes = randomised(Tied()), {0: "batch", 1: "seq"}
    example = dict(zip(("ids", "hidden"), inputs(2, 5), strict=True))
    g = gk.from_torch(module, example, named_sizes={"ids": axes, "hidden": axes})
    assert list(g.outputs) == ["1st logits"] and "head.weight" not in g.parameters
    assert {"attention", "layer_norm", "gelu", "embedding"} <= methods_used(g, training=True)
    assert_evaluates_alike(g, module, inputs(1, 1))
    assert_trains_alike(g, module, inputs(3, 9))
    with pytest.raises(gk.ShapeError, match="seq=10"):
        evaluated(g, inputs(2, 10))


def test_dropout_follows_the_mode():
    def three(m, x):
        weights = F.scaled_dot_product_attention(x * 0, x, x, dropout_p=0.5 * m.training)
        return m.each(x + 0), m.planes(x), weights

    module, x = (
        Lambda(three, each=nn.Dropout(0.25, inplace=True), planes=nn.Dropout2d(0.5)).eval(),
        torch.ones(6, 7, 4, 5),
    )
    g = gk.from_torch(module, x)
    assert_evaluates_alike(g, module, [x])
    each, planes, mixed = evaluated(g, [x], training=True)
    assert set(each.round(4).flat) == {0, 1.3333} and 0.18 < np.mean(each == 0) < 0.32
    assert set(planes.mean((2, 3)).flat) == {0, 2}
    assert set(mixed.round(4).flat) == {0, 0.5, 1, 1.5, 2} and "attention" in methods_used(g)


def test_other_branches_on_the_mode_or_a_size_are_kept():
    module = Lambda(lambda m, x: (x * 2 if m.training else x * 3) if len(x.T.T) else x)
    g = gk.from_torch(module, torch.ones(2, 1))
    assert g.inputs["inputs.0"].shape == (2, 1)
    assert [evaluated(g, [np.ones((2, 1))], mode)[0].sum() for mode in (True, False)] == [4, 6]
    g = gk.from_torch(Lambda(lambda m, x: x + 1 if x.shape[0] % 3 else x), torch.ones(2))
    assert evaluated(g, [np.ones(4)])[0].tolist() == [2] * 4
    with pytest.raises(gk.ShapeError, match=r"traced a path that needs .*batch.*batch=6"):
        evaluated(g, [np.ones(6)])


def test_a_size_that_leaves_an_axis_of_one_is_refused_in_plain_words():
    def shifted(_, x):
        y = x.new_zeros(x.shape)
        y[:, 1:] = x[:, :-1].clone()
        return y

    axes = {"inputs.0": {1: "t"}}
    g = gk.from_torch(Lambda(shifted), torch.ones(3, 5), named_sizes=axes)
    with pytest.raises(gk.ShapeError, match=r"needs t - 1 != 1 \(.*pad the input\) \(with t=2\)"):
        evaluated(g, [np.ones((3, 2))])
    with pytest.raises(gk.GraphError, match="give a longer one"):
        gk.from_torch(Lambda(shifted), torch.ones(3, 2), named_sizes=axes)


@pytest.mark.parametrize(
    "is_rare", [lambda n: math.ceil(n / 8) == 13, lambda n: n / 4 == 25.0, lambda n: (n > 98) & (n < 102)]
)
def test_a_path_that_few_sizes_take_is_not_lost_though_named_sizes_cannot_say_which(is_rare):
    module, x = Lambda(lambda m, x: x * (2 if is_rare(x.shape[0]) else 3)), torch.randn(5, 3)
    with pytest.raises(gk.GraphError, match="its trace holds only where"):
        gk.from_torch(module, x, named_sizes={"inputs.0": {0: "n"}})
    assert gk.from_torch(module, x).inputs["inputs.0"].shape == (5, 3)


def test_an_example_of_one_row_keeps_its_path():
    module, x = Lambda(lambda m, x: x.squeeze(0).softmax(0)), torch.randn(1, 3)
    assert_evaluates_alike(gk.from_torch(module, x), module, [x])
    module = Lambda(lambda m, x: x * (2 if x.shape[0] == 1 else 3))
    with pytest.raises(gk.GraphError, match="another path where n is 1"):
        gk.from_torch(module, x, named_sizes={"inputs.0": {0: "n"}})


def test_one_batch_norm_called_twice():
    module = randomised(Lambda(lambda m, x: m.norm(x) * m.norm(x * x + 3), norm=nn.BatchNorm1d(3)))
    x = torch.randn(5, 3)
    moved = assert_trains_alike(gk.from_torch(module, x, named_sizes={}), module, [x])
    assert_close(*np.stack(list(moved.values()), 1), 1e-5, "statistics")


def _grown(m, x):
    m.kept = 0.9 * m.kept + x
    return m.kept


@pytest.mark.parametrize(
    ("forward", "kept", "message"),
    [
        (_grown, nn.Buffer(torch.zeros(2)), "it assigns to 'kept'"),
        (lambda m, x: x + m.kept.add_(1), torch.zeros(2), "is mutated"),
        (lambda m, x: m.kept(x) * m.kept.num_batches_tracked, nn.BatchNorm1d(2), "kept.num_batches_tracked"),
        (lambda m, x: m.kept(x), nn.BatchNorm1d(2, momentum=None), r"momentum=None .*at 'kept'"),
    ],
)
def test_state_between_calls_is_refused_and_left_alone(forward, kept, message):
    with pytest.raises(gk.GraphError, match=message):
        gk.from_torch(Lambda(forward, kept=kept), torch.ones(3, 2), named_sizes={})
    assert not getattr(kept, "running_mean", kept).any()


def test_all_that_is_unsupported_is_listed():
    module = Lambda(lambda m, x: (torch.linalg.eigvalsh(x), x.double()))
    with pytest.raises(gk.GraphError) as caught:
        gk.from_torch(module, torch.ones(1, 2, 2), named_sizes={})
    lines = [line for line in str(caught.value).splitlines() if not line.startswith("    at ")]
    assert [line.partition(":")[0] for line in lines] == [
        "Lambda cannot be imported",
        "  aten._linalg_eigh.default",
        "  aten._to_copy.default",
    ]


def test_inference_mode_stops_the_gradient(any_device):
    def forward(m, x):
        with torch.inference_mode():
            fixed = x * 2
            with torch.enable_grad():
                also_fixed = x * 3
        return ((fixed + also_fixed) * x).sum()

    x = torch.arange(3.0)
    g = gk.from_torch(Lambda(forward), x, named_sizes={})
    ((name, given),) = g.inputs.items()
    g.set_outputs([g.grad(g.outputs[0], given)])
    np.testing.assert_array_equal(gk.build_inference_session(g, device=any_device).run({name: x})[0], 5 * x)


@pytest.mark.parametrize("write", [lambda h: h.detach()[0].mul_(2), torch.no_grad()(lambda h: h.mul_(2))])
def test_a_write_that_gradients_do_not_see_is_refused(write):
    def forward(m, x):
        h = x + 1
        write(h)
        return h

    with pytest.raises(gk.GraphError, match=r"changes a .*tensor in place"):
        gk.from_torch(Lambda(forward), torch.ones(2), named_sizes={})


@pytest.mark.parametrize(
    ("arguments", "sizes", "message"),
    [
        ((len, ()), None, "needs a torch.nn.Module"),
        ((nn.ReLU(), ()), None, r"do not fit ReLU\.forward"),
        ((nn.ReLU(), np.ones(2)), None, "at least one torch.Tensor"),
        ((nn.ReLU(), torch.ones(2)), {"x": {0: "n"}}, r"the inputs are \['input'\]"),
        ((nn.ReLU(), torch.ones(2)), {"input": {1: "n"}}, r"axis 1 of 'input', of shape \[2\]"),
        ((nn.Linear(2, 3), torch.ones(2)), {"input": {0: "n"}}, "does not let axis 0 of 'input' vary"),
    ],
)
def test_bad_arguments(arguments, sizes, message):
    with pytest.raises(gk.GradkilnError, match=message):
        gk.from_torch(*arguments, named_sizes=sizes)


def test_a_module_keeps_its_own_lists_and_dicts():
    module = torch.nn.Linear(2, 2)
    module.scales = scales = {"first": [1.0]}
    first = scales["first"]
    gk.from_torch(module, torch.zeros(3, 2))
    assert module.scales is scales and scales["first"] is first
