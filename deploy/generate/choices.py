"""How tokens are chosen: by a model's generation_config, and then by the keywords of a call."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from ...ir.support.checks import check_name, listed, one_or_several, real_number, whole_number
from ...ir.support.errors import InputError
from ..module.generation import ALWAYS, Choice

log = logging.getLogger("gradkiln")

_TINY, _HUGE = 1e-30, 1e30
# Of transformers, when a configuration samples and names none.
_USUAL_TOP_K = 50
# The options of transformers that would change a text and that we lack, with the values that change nothing.
_LACKING: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "sequence_bias", "stop_strings", "constraints"), ()),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), ()),
    **dict.fromkeys(("dola_layers", "watermarking_config"), ()),
    **{"encoder_repetition_penalty": 1, "penalty_alpha": 0, "token_healing": False},
}
_LACKING_IN_DRAWS = {"min_p": 0, "top_h": (), "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}


class Keywords(TypedDict, total=False):
    """temperature         0 takes the likeliest token; above, it divides the logits before a draw
    top_k               draws from so many of the likeliest
    top_p               and then from the fewest whose share of the probability reaches this
    repetition_penalty  above 1, makes the tokens of the text so far less likely
    stop                an id or several; a text ends before the first of them
    seed                repeats a draw; without it, each call draws anew
    inputs              an encoder's, by name, with a row for each prompt
    """

    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    stop: int | Iterable[int] | None
    seed: int | None
    inputs: Mapping[str, Any] | None


def configured(config: Any, vocabulary: int, asked_for: bool) -> Choice:
    """From the entries of a generation_config.json, or transformers' object for them.

    Options that we lack are refused if the caller `asked_for` them. A model's own are only its advice.
    """
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        raise InputError(f"generation_config is a dict, but got {type(config).__name__}")
    given = {name: value for name, value in config.items() if value is not None}
    try:
        return _configured(given, vocabulary, asked_for)
    except InputError as error:
        raise InputError(
            f"the generation_config cannot be followed: {error}. Give the Generator another one, "
            "or generation_config={} for none"
        ) from None


def _configured(given: dict[str, Any], vocabulary: int, asked_for: bool) -> Choice:
    def tokens(name: str) -> list[int]:
        """One that the model cannot write does no harm."""
        ids = (whole_number(id, f"a token of {name}") for id in one_or_several(given.get(name, ())))
        return [id for id in ids if id < vocabulary]

    if not isinstance(draws := given.get("do_sample", False), bool):
        raise InputError(f"do_sample must be true or false, but got {draws!r}")
    neutral = _LACKING | (_LACKING_IN_DRAWS if draws else {})
    if lacking := [name for name, value in neutral.items() if given.get(name, value) not in (value, [])]:
        if asked_for:
            raise InputError(f"gradkiln has no {listed(lacking)}")
        log.warning("texts are written without %s of the model's generation_config", listed(lacking))
    stop, least = tokens("eos_token_id"), whole_number(given.get("min_new_tokens", 0), "min_new_tokens")
    bans = dict.fromkeys(tokens("begin_suppress_tokens"), 1)
    bans |= dict.fromkeys(stop if least else (), min(least, ALWAYS))
    bans |= dict.fromkeys(tokens("suppress_tokens"), ALWAYS)
    return Choice(
        _temperature(given.get("temperature", 1.0)) if draws else 0.0,
        min(whole_number(given.get("top_k", _USUAL_TOP_K * draws), "top_k"), vocabulary),
        _top_p(given.get("top_p", 1.0)),
        _penalty(given.get("repetition_penalty", 1.0)),
        tuple(stop),
        tuple(bans.items()),
    )


def chosen(defaults: Choice, keywords: Keywords, vocabulary: int) -> Choice:
    for name in keywords:
        check_name(name, Keywords.__annotations__, "keyword")
    given: dict[str, Any] = {name: value for name, value in keywords.items() if value is not None}
    choice = Choice(
        _temperature(given.get("temperature", defaults.temperature)),
        min(whole_number(given["top_k"], "top_k", 1), vocabulary) if "top_k" in given else defaults.top_k,
        _top_p(given.get("top_p", defaults.top_p)),
        _penalty(given.get("repetition_penalty", defaults.penalty)),
        tuple(whole_number(id, "a stop token") for id in one_or_several(given.get("stop", defaults.stop))),
        defaults.bans,
    )
    check_tokens(choice.stop, vocabulary, "the stop token")
    if not choice.temperature and (filters := [name for name in ("top_k", "top_p") if name in given]):
        raise InputError(f"sampling with {' and '.join(filters)} needs a temperature above zero")
    return choice


def check_tokens(ids: Iterable[int], vocabulary: int, what: str) -> None:
    for id in ids:
        if not 0 <= id < vocabulary:
            raise InputError(f"{what} {id} is out of range: it must be from 0 to {vocabulary - 1}")


def _temperature(value: Any) -> float:
    return real_number(value, "temperature") and min(max(float(value), _TINY), _HUGE)


def _top_p(value: Any) -> float:
    if not 0 < real_number(value, "top_p") <= 1:
        raise InputError(f"top_p must be above 0 and at most 1, but got {value!r}")
    return max(float(value), _TINY)


def _penalty(value: Any) -> float:
    if not _TINY <= real_number(value, "repetition_penalty") <= _HUGE:
        raise InputError(f"repetition_penalty must be from {_TINY} to {_HUGE}, but got {value!r}")
    return float(value)
