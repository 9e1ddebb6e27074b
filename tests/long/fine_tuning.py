"""Takes a published chat model, which it downloads, through packing, LoRA and the files of peft."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

import gradkiln as gk

CHATS = [
    ["What is the capital of Peru?", "Lima, matey.", "And of Chile?", "Santiago, matey."],
    ["Name a prime number.", "Seven, matey."],
    ["Say hello in Japanese.", "こんにちは, matey."],
]
TARGETS = ["q_proj", "v_proj", "down_proj"]
LENGTH, STEPS, TOLERANCE = 192, 6, 1e-3


def write_chats(path: Path) -> Path:
    messages = (
        [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(c)] for c in CHATS
    )
    path.write_text("".join(f"{json.dumps({'messages': each})}\n" for each in messages))
    return path


def twin_of(name: str | Path) -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@torch.no_grad()
def loss_of_each_alone(model: torch.nn.Module, texts: list[dict]) -> float:
    pairs = [[torch.tensor(text[key])[None].long() for key in ("input_ids", "labels")] for text in texts]
    losses = [model(ids, labels=labels).loss.item() for ids, labels in pairs]
    return float(np.average(losses, weights=[(labels != -100).sum().item() for _, labels in pairs]))


@torch.no_grad()
def distance(ours: np.ndarray, model: torch.nn.Module, ids: np.ndarray) -> float:
    return float(abs(ours - model.eval()(torch.tensor(ids).long()).logits.numpy()).max())


def distances(name: str, device: str | None, folder: Path) -> dict[str, float]:
    texts = gk.read_chats(
        write_chats(folder / "chats.jsonl"), transformers.AutoTokenizer.from_pretrained(name)
    )
    (batch,), ids = gk.DataLoader.packed(texts, LENGTH, batch_size=1), texts[0]["input_ids"][None]
    g = gk.load_pretrained(name)
    gk.nn.lora(g, TARGETS, 8, 16, dropout=0.05, train="norm")
    logits = g.outputs["logits"]
    positions, labels = (g.input(x, ["batch", "seq"], "int32") for x in ("position_ids", "labels"))
    g.set_outputs([g.cross_entropy_loss(gk.nn.packed(g, logits, positions), labels)])
    with gk.build_session(g, device=device, optimizer=gk.Optimizer.adamw(1e-3), bounds="exact") as session:
        losses = []
        for _ in range(STEPS):
            session.step(batch)
            losses.append(session.read_loss())
        print(json.dumps({"losses": losses}), flush=True)
        gk.save_adapter(session, folder / "ours")
        gk.save_pretrained(session, folder / "merged")
        g.set_outputs([logits])
        with gk.build_inference_session(g, share=session, bounds="exact") as plain:
            (ours,) = plain.run({"input_ids": ids})
    found = {"packed loss": abs(losses[0] - loss_of_each_alone(twin_of(name), texts))}
    found["our adapter in peft"] = distance(
        ours, peft.PeftModel.from_pretrained(twin_of(name), folder / "ours"), ids
    )
    found["merged in transformers"] = distance(ours, twin_of(folder / "merged"), ids)

    torch.manual_seed(0)
    theirs = peft.get_peft_model(twin_of(name), peft.LoraConfig(target_modules=TARGETS, use_rslora=True))
    for parameter in theirs.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter) * parameter.requires_grad
    theirs.save_pretrained(folder / "theirs")
    g = gk.load_pretrained(name, *ids.shape)
    gk.load_adapter(g, folder / "theirs")
    with gk.build_inference_session(g, device=device) as session:
        return found | {"peft's adapter here": distance(session.run({"input_ids": ids})[0], theirs, ids)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        found = distances(args.model, args.device, Path(folder))
    print(json.dumps(found))
    if differing := [name for name, value in found.items() if not value < TOLERANCE]:
        raise SystemExit(f"these are more than {TOLERANCE} apart: {', '.join(differing)}")


if __name__ == "__main__":
    main()
