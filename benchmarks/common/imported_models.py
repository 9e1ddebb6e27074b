"""Models as transformers, timm and peft make them, with random weights, and a batch for each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.common.workloads import decoder, zipf_ids

Batch = dict[str, Tensor]

_SPECIAL_TOKENS = 3


class Objective(nn.Module):
    """The model's loss. `reads` is its keyword for `x`, if it works out the loss itself."""

    def __init__(self, model: nn.Module, reads: str | None) -> None:
        super().__init__()
        self.model, self.reads = model, reads

    def forward(self, x: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        if self.reads is None:
            return nn.functional.cross_entropy(self.model(x), labels)
        return self.model(**{self.reads: x}, attention_mask=mask, labels=labels).loss


@dataclass(frozen=True)
class Model:
    """`task` ends the name of an AutoModel class, or is "timm". `length` is in tokens, or an image's side."""

    task: str
    architecture: str
    batch: int
    length: int
    config: Mapping[str, Any] = field(default_factory=dict)
    padded: bool = False
    lora_rank: int = 0
    dtype: torch.dtype = torch.float32

    def make(self, dropout: bool = True) -> tuple[Objective, Batch]:
        """The same weights and batch in every process."""
        torch.manual_seed(0)
        module, batch = self._of_timm() if self.task == "timm" else self._of_transformers(dropout)
        return module.train(), batch

    def _of_timm(self) -> tuple[Objective, Batch]:
        import timm

        model = timm.create_model(self.architecture, **self.config)
        images = torch.randn(self.batch, 3, self.length, self.length)
        return Objective(model, None), {"x": images, "labels": torch.randint(model.num_classes, [self.batch])}

    def _of_transformers(self, dropout: bool) -> tuple[Objective, Batch]:
        import transformers

        config = transformers.AutoConfig.for_model(self.architecture, use_cache=False, **self.config)
        if not dropout:
            rates = [key for key, x in config.to_dict().items() if "drop" in key and isinstance(x, float)]
            config.update(dict.fromkeys(rates, 0.0))
        model = getattr(transformers, f"AutoModelFor{self.task}").from_config(config, dtype=self.dtype)
        reads = model.main_input_name
        if self.lora_rank:
            import peft

            # With the usual start of zeros, half of the adapters would have no gradient.
            adapters = peft.LoraConfig(r=self.lora_rank, target_modules="all-linear", init_lora_weights=False)
            model = peft.get_peft_model(model, adapters)
        return Objective(model, reads), self.batch_for(config)

    def batch_for(self, config: Any) -> Batch:
        rng = np.random.default_rng(0)

        def text(length: int) -> Tensor:
            ids = zipf_ids(rng, config.vocab_size - _SPECIAL_TOKENS, (self.batch, length))
            return torch.from_numpy(ids + _SPECIAL_TOKENS)

        x = text(self.length)
        if self.task == "SequenceClassification":
            batch = {"x": x, "labels": torch.randint(config.num_labels, [self.batch])}
        elif self.task == "Seq2SeqLM":
            batch = {"x": x, "labels": text(self.length // 2)}
        elif self.task == "SpeechSeq2Seq":
            frames = 2 * config.max_source_positions
            batch = {"x": torch.randn(self.batch, config.num_mel_bins, frames), "labels": x}
        else:
            batch = {"x": x, "labels": x.clone()}
        if self.padded:
            lengths = rng.integers(self.length // 2, self.length, (self.batch, 1), endpoint=True)
            batch["mask"] = torch.from_numpy(np.arange(self.length) < lengths).long()
        return batch


_LLAMA = decoder(49152, layers=12, width=576, inner=1536, heads=9, shared=3)
_QWEN = decoder(151936, layers=6, width=1024, inner=3072, heads=16, shared=8) | {"head_dim": 128}
_MINILM = {"num_hidden_layers": 6, "hidden_size": 384, "intermediate_size": 1536, "num_labels": 5}

SUITES = {
    "cuda": {
        "bert-base": Model("SequenceClassification", "bert", 32, 256, {"num_labels": 5}, padded=True),
        "gpt2": Model("CausalLM", "gpt2", 8, 1024),
        "llama-hf": Model("CausalLM", "llama", 8, 1024, _LLAMA),
        "llama-padded": Model("CausalLM", "llama", 8, 1024, _LLAMA, padded=True),
        "llama-lora": Model("CausalLM", "llama", 8, 512, _LLAMA, lora_rank=16),
        "qwen3": Model("CausalLM", "qwen3", 2, 2048, _QWEN),
        "t5-small": Model("Seq2SeqLM", "t5", 32, 256, {"decoder_start_token_id": 0}, padded=True),
        "whisper-tiny": Model("SpeechSeq2Seq", "whisper", 16, 128),
        "vit-small": Model("timm", "vit_small_patch16_224", 64, 224),
        "convnext-tiny": Model("timm", "convnext_tiny", 64, 224),
        "efficientnet-b0": Model("timm", "efficientnet_b0", 64, 224),
    },
    "cpu": {
        "minilm": Model("SequenceClassification", "bert", 8, 128, _MINILM, padded=True),
        "distilgpt2": Model("CausalLM", "gpt2", 8, 128, {"n_layer": 6}),
    },
}
