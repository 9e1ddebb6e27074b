"""peft's adapter_config.json. Every option is implemented, has no bearing once trained, or is refused."""

import collections
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ...frontend.nn.adapters import Settings
from ...frontend.pretrained.config import Config
from ...frontend.provenance import Adapter, Base
from ...ir.support.errors import DataError
from .pattern_matching import full_matches

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

MOST_RANK = MOST_NAMES = 2**16
MOST_PATTERN_CHARACTERS = 2**20

_BOOKKEEPING = ("task_type", "auto_mapping", "peft_version", "revision", "inference_mode", "runtime_config")
# The tensors show what these chose, and the graph which way round a weight is stored.
_SHOWN_ELSEWHERE = ("bias", "fan_in_fan_out", "ensure_weight_tying", "layers_pattern")
# Each counts only along with an option that is refused, or for the values that training started from.
_DEPENDENT = ("megatron_core", "qalora_group_size", "eva_config")
# The others change the base's weights as well, or keep a factor from training.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora")


class PeftConfig:
    """Its methods answer for any of the model's `layers`."""

    def __init__(self, options: Mapping[str, Any], place: str, layers: Sequence[str]) -> None:
        self._config, self._place = (config := Config(options, place)), place
        config.choice("peft_type", ["LORA"])
        self.base = config.get("base_model_name_or_path", "")
        config.need(isinstance(self.base, str), "base_model_name_or_path", "it must be a text")
        self._ranks, self._rank = self._by_pattern("rank_pattern"), config.whole("r", 8, MOST_RANK)
        are_ranks = all(x == int(x) <= MOST_RANK for x in self._ranks.values())
        config.need(are_ranks, "rank_pattern", f"a rank must be an integer from 1 to {MOST_RANK:,}")
        self._alphas, self._alpha = self._by_pattern("alpha_pattern"), config.positive("lora_alpha", 8)
        self._dropout, self._by_root = (
            config.probability("lora_dropout", 0.0),
            config.flag("use_rslora", False),
        )
        self._targets, self._excluded = self._names("target_modules"), self._names("exclude_modules")
        self._saved = self._names("modules_to_save")
        self._in_all_layers = config.get("layers_to_transform", []) == []
        plain = config.get("init_lora_weights", True) in _PLAIN_STARTS
        config.need(
            plain, "init_lora_weights", "gradkiln loads only adapters that are plain LoRA on the base"
        )
        config.skip(*_BOOKKEEPING, *_SHOWN_ELSEWHERE, *_DEPENDENT)
        # That covers the options of later releases too, which are off unless they are given.
        for key in config.unread():
            config.need(options[key] in (False, {}, []), key, "gradkiln does not implement that")
        self._matched = full_matches(self._patterns(), layers, place)

    def _by_pattern(self, key: str) -> dict[str, float]:
        given = self._config.get(key, {})
        fits = isinstance(given, dict) and all(
            type(x) in (int, float) and 0 < x < 1e38 for x in given.values()
        )
        self._config.need(fits, key, "it must give a positive number for each pattern")
        self._config.need(len(given) <= MOST_NAMES, key, f"it may not have more than {MOST_NAMES:,} patterns")
        return given

    def _names(self, key: str) -> str | list[str]:
        given = self._config.get(key, [])
        fits = isinstance(given, str) or (isinstance(given, list) and all(isinstance(x, str) for x in given))
        self._config.need(fits, key, "it must be a pattern or a list of names")
        few = isinstance(given, str) or len(given) <= MOST_NAMES
        self._config.need(few, key, f"it may not have more than {MOST_NAMES:,} names")
        return given

    def _patterns(self) -> list[str]:
        patterns = [x for x in (self._targets, self._excluded) if isinstance(x, str)]
        patterns += map(_ending_in, self._ranks | self._alphas)
        if (count := sum(map(len, patterns))) > MOST_PATTERN_CHARACTERS:
            raise DataError(
                f"{self._place}: its patterns have {count:,} characters, "
                f"past the limit of {MOST_PATTERN_CHARACTERS:,}"
            )
        for pattern in patterns:
            try:
                re.compile(pattern)
            except (re.error, ValueError, OverflowError, RecursionError) as error:
                raise DataError(
                    f"{self._place}: {pattern!r:.200} is no regular expression: {error}"
                ) from None
        return patterns

    def _among(self, names: str | list[str], layer: str) -> bool:
        if isinstance(names, str):
            return layer in self._matched[names]
        return any(f".{layer}".endswith(f".{name}") for name in names)

    def may_adapt(self, layer: str) -> bool:
        saved = any(f".{name}." in f".{layer}." for name in self._saved)
        return self._among(self._targets, layer) and not (saved or self._among(self._excluded, layer))

    def must_adapt(self, layer: str) -> bool:
        return self._in_all_layers and self.may_adapt(layer)

    def settings(self, layer: str) -> Settings:
        rank, alpha = (
            next((x for key, x in patterns.items() if layer in self._matched[_ending_in(key)]), usual)
            for patterns, usual in ((self._ranks, self._rank), (self._alphas, self._alpha))
        )
        return Settings(int(rank), alpha * math.sqrt(rank) if self._by_root else alpha, self._dropout)


def _ending_in(pattern: str) -> str:
    return rf"(.*\.)?({pattern})"


def options_for(
    adapters: Mapping[str, Adapter], layers: Collection[str], saved: Collection[str], base: Base | None
) -> dict[str, Any]:
    """`adapters` are by layer, `layers` are all that the model has, and those in `saved` are stored whole."""
    rank = collections.Counter(x.rank for x in adapters.values()).most_common(1)[0][0]
    alpha = collections.Counter(x.alpha for x in adapters.values()).most_common(1)[0][0]
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if base else None,
        "base_model_name_or_path": base.name if base else None,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": max(x.dropout for x in adapters.values()),
        "target_modules": _targets(adapters, layers),
        "rank_pattern": {f"^{re.escape(name)}": x.rank for name, x in adapters.items() if x.rank != rank},
        "alpha_pattern": {f"^{re.escape(name)}": x.alpha for name, x in adapters.items() if x.alpha != alpha},
        "fan_in_fan_out": any(x.inputs_first and "product" in x.uses for x in adapters.values()),
        "modules_to_save": sorted(saved) or None,
    }


def _targets(adapted: Collection[str], layers: Collection[str]) -> str | list[str]:
    """The shortest of peft's three spellings that means exactly these."""
    for names in ({layer.rpartition(".")[2] for layer in adapted}, set(adapted)):
        endings = tuple(f".{name}" for name in names)
        if {layer for layer in layers if f".{layer}".endswith(endings)} == set(adapted):
            return sorted(names)
    return "|".join(map(re.escape, sorted(adapted)))
