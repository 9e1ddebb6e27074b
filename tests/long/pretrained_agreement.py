"""Compares published models' f32 logits and greedy tokens with those of transformers. It downloads them."""

import argparse
import json

import torch
import transformers

import gradkiln as gk

MODELS = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"
PROMPT = "The history of the printing press begins in the fifteenth century, when a goldsmith in Mainz"
TOKENS = 32


def agrees(name: str, device: str | None) -> bool:
    prompt = transformers.AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt").input_ids
    twin = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        text = twin.generate(prompt, max_new_tokens=TOKENS, do_sample=False, eos_token_id=None)
        expected = twin(text).logits.numpy()
    session = gk.build_inference_session(gk.load_pretrained(name), device=device)
    with session, gk.Generator(session) as generator:
        distance = float(abs(session.run({"input_ids": text})[0] - expected).max())
        same = generator.generate(prompt[0], TOKENS, stop=[]) == text[0, -TOKENS:].tolist()
    print(json.dumps({"model": name, "distance": distance, "same_tokens": same}), flush=True)
    return distance < 1e-3 and same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--device")
    args = parser.parse_args()
    if differing := [name for name in args.models if not agrees(name, args.device)]:
        raise SystemExit(f"these differ from transformers: {', '.join(differing)}")


if __name__ == "__main__":
    main()
