"""Fine-tunes a chat model with 4-bit LoRA, and writes an adapter, a merged model and a generator.

Stop it at any time: the same command goes on from the last checkpoint.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from generate import add_model_arguments, show
from mnist import positive

import gradkiln as gk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IGNORED = -100
HELD_OUT = 3
SAMPLE_ORDERS = 160
MOST_NEW_TOKENS = 32
STEPS_BETWEEN_CHECKPOINTS = 100


def write_orders(path: Path) -> Path:
    """Requests in plain words, each answered with a line of a stock list."""
    openings = ["Send me", "I would like to order", "Could you please bring us", "We need"]
    numbers = ["two", "three", "four", "five", "six", "seven", "eight", "nine"]
    colours = ["red", "green", "blue", "yellow", "black", "white"]
    things = ["chairs", "lamps", "cups", "bicycles", "notebooks", "umbrellas", "towels"]
    shape = [len(each) for each in (openings, numbers, colours, things)]
    drawn = np.random.default_rng(0).permutation(np.prod(shape))[: HELD_OUT + SAMPLE_ORDERS]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        for o, n, c, t in zip(*np.unravel_index(drawn, shape), strict=True):
            request = {"role": "user", "content": f"{openings[o]} {numbers[n]} {colours[c]} {things[t]}."}
            answer = {"role": "assistant", "content": f"item={things[t]}; colour={colours[c]}; count={n + 2}"}
            print(json.dumps({"messages": [request, answer]}), file=file)
    return path


def load_tokenizer(model: str) -> Any:
    try:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(str(Path(model).expanduser()), trust_remote_code=False)
    except ImportError:
        raise gk.DataError("reading chats needs transformers: pip install transformers jinja2") from None
    except Exception as error:  # The library raises no narrower class.
        raise gk.DataError(f"cannot load the tokenizer of {model}: {error}") from None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file", nargs="?", type=Path, help='JSON lines of "messages", or of "prompt" and "completion"'
    )
    add_model_arguments(parser, MODEL)
    parser.add_argument(
        "--out", type=Path, default=Path("runs/finetune"), help="the folder for all that it writes"
    )
    parser.add_argument(
        "--weights", choices=["nf4", "int8", "bf16"], default="nf4", help="how the base is held"
    )
    parser.add_argument("--targets", nargs="+", default=["q_proj", "v_proj"], help="GPT-2 has c_attn")
    parser.add_argument("--rank", type=positive, default=8)
    parser.add_argument("--dropout", type=float, default=0.05)
    parser.add_argument("--epochs", type=positive, default=1)
    parser.add_argument("--length", type=positive, default=256, help="the tokens in a row")
    parser.add_argument("--too-long", choices=["refuse", "cut", "skip"], default="refuse")
    parser.add_argument("--batch", type=positive, default=1, help="the rows in a step")
    parser.add_argument("--limit", type=positive, help="the most texts to train on")
    parser.add_argument("--lr", type=float, default=0.002)
    parser.add_argument("--recompute", type=positive, help="saves memory; the layers in a segment")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    tokenizer = load_tokenizer(args.model)
    texts = gk.read_chats(args.file or write_orders(args.out / "orders.jsonl"), tokenizer)
    if len(texts) <= HELD_OUT:
        raise gk.DataError(f"there are {len(texts)} texts, but {HELD_OUT} are held out to try the model on")
    held_out, texts = texts[:HELD_OUT], texts[HELD_OUT:][: args.limit]
    loader = gk.DataLoader.packed(
        texts, args.length, batch_size=args.batch, too_long=args.too_long, drop_last=False
    )

    g = gk.load_pretrained(args.model, weights=args.weights)
    adapters = gk.nn.lora(g, args.targets, args.rank, 2 * args.rank, dropout=args.dropout)
    count = sum(np.prod(g.parameters[name].shape) for name in adapters)
    print(f"training {count:,} parameters on {len(texts):,} texts in {loader.num_samples:,} rows")
    assert isinstance(g.outputs, dict)
    logits = g.outputs["logits"]
    positions, labels = (g.input(name, ["batch", "seq"], "int32") for name in ("position_ids", "labels"))
    # The logits are left out of the outputs, so that a step need not keep them.
    g.set_outputs(
        {"loss": g.cross_entropy_loss(gk.nn.packed(g, logits, positions), labels, ignore_index=IGNORED)}
    )
    builder = gk.LearnerBuilder(args.out).with_file_checkpointer(
        every=STEPS_BETWEEN_CHECKPOINTS, frozen=False
    )
    learner = builder.num_epochs(args.epochs).build(
        g,
        gk.Optimizer.adamw(args.lr),
        device=args.device,
        precision=args.precision,
        recompute=args.recompute,
        bounds="exact",
    )
    session = learner.fit(loader)
    print(learner.summary())

    gk.save_adapter(session, args.out / "adapter")
    gk.save_pretrained(session, args.out / "merged")
    prompts = [text["input_ids"][: np.argmax(text["labels"] != IGNORED)].tolist() for text in held_out]
    capacity = max(args.length, *map(len, prompts)) + MOST_NEW_TOKENS
    g.set_outputs({"logits": logits})
    with gk.Generator(g, capacity=capacity, share=session, precision=args.precision) as generator:
        gk.export(generator, args.out / "generator.gkm")
    print(f"{args.out} holds adapter/, merged/ and generator.gkm, which answers:")

    ends = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    with gk.load_generator(args.out / "generator.gkm", device=args.device) as generator:
        for prompt in prompts:
            answer = generator.generate(prompt, MOST_NEW_TOKENS, temperature=0, stop=ends)
            show(f"  {tokenizer.decode(prompt)[-80:]!r} -> {tokenizer.decode(answer)!r}")


if __name__ == "__main__":
    try:
        main()
    except gk.GradkilnError as error:
        sys.exit(f"{type(error).__name__}: {error}")
