"""Compares a Generator's greedy tokens with those of transformers' `generate`, for imported models.

The tiny random ones write past their sliding windows, and over several pages of the cache. `--real` takes
t5-small and whisper-tiny from the Hub instead.
"""

import argparse
import sys
from typing import Any, NamedTuple

import torch
import transformers

import gradkiln as gk
from gradkiln.frontend.generation import caches

VOCABULARY, CAPACITY, PAGE = 61, 56, 32
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.3}
LLAMA = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 16}
WINDOWS = {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
UNTIED = {"tie_word_embeddings": False}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "initializer_factor": 3.0}
HALF = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
BOTH = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in HALF.items()}
BOTH |= {"d_model": 32, "init_std": 0.3, "decoder_start_token_id": 1}
WHISPER = BOTH | {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": [5, 6]}


class Case(NamedTuple):
    """`masked` imports it with an attention_mask."""

    model_type: str
    config: dict[str, Any]
    attention: str | None = None
    masked: bool = False


CASES = {
    "llama": Case("llama", LLAMA),
    "llama-masked-eager": Case("llama", LLAMA, "eager", True),
    "gemma3": Case("gemma3_text", LLAMA | WINDOWS | UNTIED),
    "gemma2-eager": Case("gemma2", LLAMA | WINDOWS | UNTIED, "eager"),
    "phi3": Case("phi3", LLAMA | {"sliding_window": 7}),
    "qwen-yarn": Case("qwen2", LLAMA | {"max_position_embeddings": 64, "rope_parameters": YARN}),
    "mixtral": Case("mixtral", LLAMA | {"num_local_experts": 4}),
    "qwen3-moe": Case("qwen3_moe", LLAMA | {"num_experts": 5, "num_experts_per_tok": 3, "head_dim": 8}),
    "gpt2": Case("gpt2", SIZES | {"n_positions": 64}),
    "opt": Case("opt", SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3}),
    "gpt_neox": Case("gpt_neox", SIZES | {"intermediate_size": 48}),
    "bloom": Case("bloom", SIZES | UNTIED),
    "t5": Case("t5", T5 | {"decoder_start_token_id": 0}, masked=True),
    "t5-eager": Case("t5", T5 | {"decoder_start_token_id": 0}, "eager"),
    "whisper": Case("whisper", WHISPER),
    "bart": Case("bart", BOTH | {"forced_eos_token_id": None}, masked=True),
}


def tiny(case: Case) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(case.model_type, **TOKENS, **case.config)
    kind = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    kind = transformers.AutoModelForSpeechSeq2Seq if case.model_type == "whisper" else kind
    return kind.from_config(config, attn_implementation=case.attention).eval()


def sources(model: Any, rows: int, length: int, masked: bool) -> dict[str, Any]:
    if model.main_input_name == "input_features":
        return {
            "input_features": torch.randn(
                rows, model.config.num_mel_bins, 2 * model.config.max_source_positions
            )
        }
    ids = torch.randint(3, VOCABULARY, (rows, length))
    mask = (torch.arange(length) < length - 2).long().repeat(rows, 1)
    return {"input_ids": ids} | ({"attention_mask": mask} if masked else {})


def imported(model: Any, masked: bool) -> gk.Graph:
    ids = torch.randint(3, VOCABULARY, (2, 9))
    if model.config.is_encoder_decoder:
        given = sources(model, 2, 11, masked)
        sizes = {
            name: {0: "batch", 1: "source"} if x.ndim == 2 else {0: "batch"} for name, x in given.items()
        }
        given["decoder_input_ids"], sizes["decoder_input_ids"] = ids, {0: "batch", 1: "seq"}
    else:
        given = {"input_ids": ids} | ({"attention_mask": torch.ones_like(ids)} if masked else {})
        sizes = {name: {0: "batch", 1: "seq"} for name in given}
    return gk.from_torch(model, given | {"use_cache": False}, named_sizes=sizes)


def agree(
    model: Any, generator: gk.Generator, prompt: list[int], count: int, inputs: Any, **more: Any
) -> list[int]:
    """Whisper's own `generate` would make a prompt of its own."""
    given = {"decoder_input_ids" if inputs else "input_ids": torch.tensor([prompt]), **inputs}
    generate = transformers.GenerationMixin.generate
    expected = generate(model, **given, max_new_tokens=count, do_sample=False, **more)[
        0, len(prompt) :
    ].tolist()
    if expected[-1] == model.generation_config.eos_token_id:
        expected.pop()
    found = generator.generate(prompt, count, inputs=inputs, **more)
    assert found == expected, f"\n{found}\n{expected}"
    return found


def check_tiny(case: Case, device: str) -> str:
    model, written = tiny(case), []
    with gk.Generator(imported(model, case.masked), capacity=CAPACITY, device=device) as generator:
        for length, more in ((1, {}), (37, {"repetition_penalty": 1.5})):
            prompt = [model.generation_config.decoder_start_token_id or 0] * model.config.is_encoder_decoder
            prompt += torch.randint(3, VOCABULARY, (length,)).tolist()
            inputs = sources(model, 1, 6 + length, case.masked) if model.config.is_encoder_decoder else {}
            written += agree(model, generator, prompt, CAPACITY - len(prompt), inputs, **more)
    return f"{len(written)} tokens agree, {len(set(written))} of them different"


def check_t5(device: str) -> str:
    name = "google-t5/t5-small"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = "translate English to German: The house is small, but the garden behind it has many old trees."
    with gk.Generator(imported(model, True), device=device) as generator:
        return tokenizer.decode(agree(model, generator, [0], 40, dict(tokenizer(text, return_tensors="pt"))))


def check_whisper(device: str) -> str:
    """Of a gliding tone, for which it writes little. So it is also made to go on."""
    name = "openai/whisper-tiny"
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name).eval()
    processor = transformers.AutoProcessor.from_pretrained(name)
    sound = torch.sin(torch.linspace(20, 120, 48000) ** 2).numpy()
    inputs = dict(processor(sound, sampling_rate=16000, return_tensors="pt"))
    prompt = processor.tokenizer.convert_tokens_to_ids(
        ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    )
    model.generation_config.min_new_tokens = 30
    with gk.Generator(imported(model, False), device=device) as generator:
        return processor.decode(agree(model, generator, prompt, 40, inputs, repetition_penalty=1.3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--real", action="store_true")
    args, failed = parser.parse_args(), False
    if args.real:
        for check in (check_t5, check_whisper):
            print(check(args.device), flush=True)
        return
    caches.PAGE = PAGE
    for name in args.names or CASES:
        try:
            print(f"{name}: {check_tiny(CASES[name], args.device)}", flush=True)
        except (AssertionError, gk.GradkilnError) as error:
            failed = True
            print(f"{name}: FAILED: {error}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
