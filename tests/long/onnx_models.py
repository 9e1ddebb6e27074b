"""Imports whole models through ONNX, and prints how far they are from PyTorch in float64.

python -m tests.long.onnx_models resnet18     # downloads timm/resnet18.a1_in1k
python -m tests.long.onnx_models gpt2 vit     # small ones from `transformers`, with random weights
"""

import argparse
import copy
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import gradkiln as gk
from gradkiln.frontend.analysis import graph_info, parameter_info

from benchmarks.common.torch_resnet import ResNet

# A tie's width is its distance from zero, over the standard deviation of its layer.
TOLERANCES = {"logits": 1e-5, "statistics": 1e-5, "gradients": 1e-4, "widest tie": 1e-5}
Case = tuple[Any, Any, dict[int, str]]


class Logits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        # Exporters merge weights that are equal, as fresh biases are.
        for weights in model.parameters():
            weights.data += 0.05 * torch.randn_like(weights)

    def forward(self, x: Any) -> Any:
        return self.model(x).logits


def resnet18() -> Case:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    module = ResNet()
    module.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return module, torch.randn(3, 3, 224, 224), {0: "batch"}


def gpt2() -> Case:
    from transformers import GPT2Config, GPT2LMHeadModel

    undropped: dict[str, Any] = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = GPT2Config(n_layer=2, n_head=3, n_embd=48, n_positions=64, use_cache=False, **undropped)
    return Logits(GPT2LMHeadModel(config)), torch.randint(0, 50257, (3, 13)), {0: "batch", 1: "seq"}


def vit() -> Case:
    from transformers import ViTConfig, ViTForImageClassification

    sizes: dict[str, Any] = {
        "num_labels": 7,
        "hidden_size": 48,
        "intermediate_size": 80,
        "image_size": 32,
        "patch_size": 8,
    }
    config = ViTConfig(num_hidden_layers=2, num_attention_heads=3, **sizes)
    return Logits(ViTForImageClassification(config)), torch.randn(3, 3, 32, 32), {0: "batch"}


MODELS = {"resnet18": resnet18, "gpt2": gpt2, "vit": vit}


class Results(NamedTuple):
    """`passed` says, for each ReLU of the training pass in turn, which of its inputs it let through."""

    values: dict[str, dict[str, np.ndarray]]
    passed: list[np.ndarray]


class Relus(torch.overrides.TorchFunctionMode):
    """Makes each ReLU let through what `passed` says, and notes the inputs for which that is overruling it.

    An input that rounds to the other side of zero moves a deep network's gradients by some 1e-4. Both sides
    are right, so the comparison takes the same one, and checks that the input really was a tie.
    """

    def __init__(self, passed: list[np.ndarray] | None = None) -> None:
        super().__init__()
        self.given = None if passed is None else iter(passed)
        self.passed: list[np.ndarray] = []
        self.overruled: list[float] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.Tensor.relu_:
            return function(*args, **(kwargs or {}))
        x = args[0].detach().numpy()
        self.passed.append(x > 0 if self.given is None else next(self.given))
        self.overruled += list(np.abs(x[self.passed[-1] != (x > 0)]) / x.std())
        return args[0].mul_(torch.from_numpy(self.passed[-1]))


def torch_results(module: Any, x: Any, labels: Any, dtype: Any, relus: Relus) -> Results:
    module, x = copy.deepcopy(module).to(dtype), x.to(dtype) if x.is_floating_point() else x
    logits = module.eval()(x).detach().numpy()
    with relus:
        trained = module.train()(x)
    torch.nn.functional.cross_entropy(trained.flatten(0, -2), labels.flatten()).backward()
    values = {
        "logits": {"": logits},
        "gradients": {name: weights.grad.numpy() for name, weights in module.named_parameters()},
        "statistics": {name: kept.numpy() for name, kept in module.named_buffers() if "running" in name},
    }
    return Results(values, relus.passed)


def our_results(g: gk.Graph, module: Any, x: Any, labels: Any, device: str) -> Results:
    (logits,), inputs = graph_info.output_tensors(g), {"x": x.numpy(), "labels": labels.numpy()}
    relus = [node for node in g._nodes if node._op == "relu"]
    loss = g.cross_entropy_loss(logits, g.input("labels", logits.shape[:-1], "int32"))
    g.set_outputs([loss, logits, *relus])
    # Either name of a tied weight may be the one that an exporter keeps.
    first = {weights: name for name, weights in module.named_parameters()}
    names = {name: first[module.get_parameter(name)] for name in parameter_info.trainable(g)}
    with gk.build_session(g, device=device) as session:
        (evaluated,) = session.run({"x": inputs["x"]}, outputs=[1])
        for name, array in inputs.items():
            session.set_input(name, array)
        session.backward()
        values = {
            "logits": {"": evaluated},
            "gradients": {own: session.read_param_grad(name) for name, own in names.items()},
            "statistics": {name: session.read_param(name) for name in g.parameters if "running" in name},
        }
        return Results(values, [session.read_output(2 + number) > 0 for number in range(len(relus))])


def distance(found: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> float:
    """The norm of the difference over that of the expected values, across all the tensors."""
    squares = [(np.sum((found[name] - x) ** 2), np.sum(x**2)) for name, x in expected.items()]
    return float(np.sqrt(np.divide(*np.sum(squares, 0))))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--device", default="cpu")
    arguments, agree = parser.parse_args(), True
    for model in arguments.models:
        torch.manual_seed(0)
        module, x, axes = MODELS[model]()
        labels = module.eval()(x).argmin(-1)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model.onnx"
            options = {"dynamic_shapes": (axes,), "opset_version": 23, "optimize": False, "verbose": False}
            torch.onnx.export(module, (x[:2],), path, **options)
            g = gk.load_onnx(path)
        found = {"PyTorch in float32": torch_results(module, x, labels, torch.float32, Relus())}
        found["load_onnx"] = our_results(g, module, x, labels, arguments.device)
        for door, (results, passed) in found.items():
            relus = Relus(passed)
            expected = torch_results(module, x, labels, torch.float64, relus).values
            off = {kind: distance(results[kind], values) for kind, values in expected.items() if values}
            off["widest tie"] = max(relus.overruled, default=0.0)
            agree = agree and all(value <= TOLERANCES[kind] for kind, value in off.items())
            figures = ", ".join(f"{kind} {value:.1e}" for kind, value in off.items())
            print(f"{model}, {door}: {figures}, ties {len(relus.overruled)}", flush=True)
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
