"""Continues a text with a pretrained language model."""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import gradkiln as gk

MODEL = "HuggingFaceTB/SmolLM2-135M"
END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>")


def add_model_arguments(parser: argparse.ArgumentParser, model: str = MODEL) -> None:
    parser.add_argument("--model", default=model, help=f"a Hugging Face name or a folder (default: {model})")
    parser.add_argument("--device", help="auto, cuda, vulkan or cpu (default: GRADKILN_DEVICE, or auto)")
    parser.add_argument("--precision", choices=["fp32", "tf32", "bf16", "fp16"], default="fp32")


def load_tokenizer(model: str) -> Any:
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise gk.DataError("reading text needs tokenizers: pip install 'tokenizers<1'") from None
    folder = Path(model).expanduser()
    try:
        tokenizer = (
            Tokenizer.from_file(str(folder / "tokenizer.json"))
            if folder.is_dir()
            else Tokenizer.from_pretrained(model)
        )
    except Exception as error:  # The library raises no narrower class.
        raise gk.DataError(f"cannot load the tokenizer.json of {model}: {error}") from None
    # One that was saved after training may still pad or cut every text to that run's length.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def end_ids(tokenizer: Any) -> list[int]:
    return [id for id in map(tokenizer.token_to_id, END_TOKENS) if id is not None]


def show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a new language is")
    add_model_arguments(parser)
    parser.add_argument("--tokens", type=int, default=64, help="the most to write")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 always takes the likeliest token")
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    tokenizer = load_tokenizer(args.model)
    prompt = tokenizer.encode(args.prompt).ids
    g, capacity = gk.load_pretrained(args.model), max(len(prompt) + args.tokens, 2)
    start = time.perf_counter()
    with gk.Generator(g, capacity=capacity, device=args.device, precision=args.precision) as generator:
        text = generator.generate(
            prompt,
            args.tokens,
            temperature=args.temperature,
            top_k=args.top_k,
            top_p=args.top_p,
            stop=end_ids(tokenizer),
            seed=args.seed,
        )
    show(tokenizer.decode(prompt + text))
    print(f"\n{len(text)} tokens in {time.perf_counter() - start:.1f} s, with compilation", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except gk.GradkilnError as error:
        sys.exit(f"{type(error).__name__}: {error}")
