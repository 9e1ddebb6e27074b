"""The code blocks of the README and the docs, and the files and names that they take for granted."""

import re
import shutil
import struct
import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.numpy

import gradkiln as gk
from gradkiln.cli.workloads import WORKLOADS
from gradkiln.frontend.analysis.parameter_info import initial_value

from support.paths import ROOT
from support.pretrained import LLAMA, VOCABULARY, saved, word_tokenizer

# The index has the README's name, and no code.
PAGES = {page.stem: page for page in (*sorted((ROOT / "docs").rglob("*.md")), ROOT / "README.md")}


class Block(NamedTuple):
    language: str
    text: str
    line: int


def blocks(page):
    """One with no language is `sh` if it starts with a command of ours, and otherwise `text`."""
    whole, found = PAGES[page].read_text(), []
    for match in re.finditer(r"^ *```(\w*)\n(.*?)^ *```", whole, re.DOTALL | re.MULTILINE):
        text = textwrap.dedent(match[2])
        language = match[1] or (
            "sh" if re.search(r"^(\w+=\S+ )*(python|gradkiln) ", text, re.MULTILINE) else "text"
        )
        found.append(Block(language, text, whole.count("\n", 0, match.start(2))))
    return found


MODEL = """\
import numpy as np

import gradkiln as gk


def build():
    g = gk.Graph()
    logits = gk.nn.Linear(g, "head", 4, 2)(g.input("x", ["batch", 4]))
    labels = g.input("labels", ["batch"], dtype="int32")
    g.set_outputs({"loss": g.cross_entropy_loss(logits, labels), "logits": logits})
    return g


images = np.random.default_rng(0).normal(size=(80, 4))
labels = (images[:, 0] > 0).astype(int)
"""
TRAIN = (
    f"{MODEL}gk.Trainer(gk.build_session(build())).train(gk.DataLoader(images, labels, batch_size=8), 1)\n"
)


def usual(patch):
    """What every page may assume. The working folder gets a model and a script."""
    Path("model.py").write_text(MODEL)
    Path("train.py").write_text(TRAIN)
    names = {}
    exec(MODEL, names)
    loader = gk.DataLoader(names["images"], names["labels"], batch_size=8)
    names |= dict.fromkeys(("loader", "train_loader", "valid_loader"), loader)
    return names | {"g": names["build"](), "optimizer": gk.Optimizer.sgd(0.1)}


def _operator(names, patch):
    from gradkiln.frontend.operators import pointwise as methods
    from gradkiln.ir.ops import pointwise as table

    names |= {name: getattr(methods, name) for name in ("operator", "Operand", "Tensor")} | {"_op": table._op}


def _small_workload(names, patch):
    patch.setitem(WORKLOADS, "chargpt", WORKLOADS["diffusion"])


def _session(names, patch):
    names["session"] = gk.build_session(names["g"])


def _ranks(names, patch):
    """The page's Python is the script that its mpiexec launches."""
    pytest.importorskip("mpi4py")
    given = "g, loader = build(), gk.DataLoader(images, labels, batch_size=8)\n"
    given += "learner = gk.Learner(g, gk.Optimizer.adamw(1e-3))\n"
    code = (block.text for block in blocks("distributed") if block.language == "python")
    Path("train.py").write_text("".join([MODEL, given, *code]))


def _torch(names, patch):
    torch = pytest.importorskip("torch")

    class Masked(torch.nn.Embedding):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids) * attention_mask[..., None]

    names |= {"model": Masked(5, 2), "ids": torch.zeros(2, 3, dtype=torch.long), "mask": torch.ones(2, 3)}


def _onnx(names, patch):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["": 17]>
        model (float[batch, 4] x) => (float[batch, 2] y) <float[4, 2] w = {1, 0, 0, 1, 1, 0, 0, 1}>
        { y = MatMul(x, w) }"""
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    data = {}
    exec(MODEL, data)
    np.savez("data.npz", x=data["images"], labels=data["labels"])


def _language_model(names, patch):
    """A tiny model stands in a folder of the real one's name, which is where it is looked for first."""
    tokenizers = pytest.importorskip("tokenizers")
    words = {f"w{n}": n for n in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w5"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    Path("HuggingFaceTB").mkdir()
    saved(Path("HuggingFaceTB/SmolLM2-135M"), LLAMA | {"num_hidden_layers": 1})
    patch.setattr(tokenizers, "Tokenizer", type("Tokenizer", (), {"from_pretrained": lambda name: tokenizer}))


def _chat_model(names, patch):
    folder = Path("HuggingFaceTB/SmolLM2-135M-Instruct")
    folder.parent.mkdir()
    word_tokenizer().save_pretrained(saved(folder, LLAMA | {"num_hidden_layers": 1}))
    Path("chats.jsonl").write_text('{"prompt": "w4 w5", "completion": "w6"}\n' * 3)


def _mnist_files(names, patch):
    graph = WORKLOADS["mnist"].graph()
    safetensors.numpy.save_file(
        {n: initial_value(graph, n, 0) for n in graph.parameters}, "weights.safetensors"
    )
    np.save("images.npy", np.zeros((3, 784), "f4"))
    np.zeros((3, 784), "f4").tofile("images.f32")
    shutil.copytree(ROOT / "examples", "examples", dirs_exist_ok=True)
    Path("train-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 160, 28, 28) + bytes(160 * 784))
    Path("train-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 160) + bytes(160))


def _tables(names, patch):
    g = names["g"]
    names |= {"table": g.parameter("table", [9, 4]), "positions": g.parameter("positions", [16, 4])}


def _with_norm(names, patch):
    g = names["g"] = gk.Graph()
    h = g.input("x", [8, 4])
    for n in range(3):
        with g.scope(f"layer{n}"):
            h = gk.nn.LayerNorm(g, f"norm{n}", 4)(h)
    g.set_outputs([g.mean(h * h)])


def _fixed_sizes(names, patch):
    names["g"] = WORKLOADS["mnist"].graph()


def _digits(names, patch):
    names |= {"images": np.zeros((32, 784)), "classes": np.zeros(32, int)}


def _gan(names, patch):
    g = names["g"] = gk.Graph()
    score = g.parameter("critic.w", [], init=1.0) * g.parameter("generator.w", [], init=1.0)
    g.set_outputs({"critic_loss": score, "generator_loss": -score})


def _records(names, patch):
    for name in ("a", "b", "tuning"):
        shutil.copy(ROOT / "tests/data/version-1/tuning.jsonl", f"{name}.jsonl")


# Each runs before any block that holds its text.
NEEDS = {
    "@operator": _operator,
    "inspect chargpt": _small_workload,
    "gk.Trainer(session, gk.TrainConfig(optimizer": _session,
    "mpiexec -n 2": _ranks,
    "import torch": lambda names, patch: pytest.importorskip("torch"),
    "gk.from_torch(": _torch,
    "profile model.onnx": _onnx,
    "from transformers import": lambda names, patch: pytest.importorskip("transformers"),
    'name = "HuggingFaceTB/SmolLM2-135M"': _language_model,
    "gk.read_chats(": _chat_model,
    "export mnist": _mnist_files,
    "train mnist": _mnist_files,
    "positions[:seq]": _tables,
    '"labels": classes': _digits,
    "*norm*": _with_norm,
    "gk.tune(": _fixed_sizes,
    "critic_loss": _gan,
    "a.jsonl": _records,
}
