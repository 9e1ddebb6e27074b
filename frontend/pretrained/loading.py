"""load_pretrained: from a configuration and its weights to a Graph."""

import logging
import os

from ...ir.support.errors import DataError, InputError
from ..graph import Graph
from ..provenance import provenance_of
from .config import Config, UnknownChoiceError
from .decoder import HEAD, Decoder, Names
from .generation_config import read_generation_config
from .gpt2 import Gpt2
from .imported import import_model
from .llama import FAMILY, Llama
from .source import Source, base_of, open_source, read_json
from .storing import check_weights, store_weights
from .weights import Stored, fitting_weights, is_copy, list_weights

log = logging.getLogger("gradkiln")

_DECODERS: dict[str, type[Decoder]] = {"gpt2": Gpt2, **dict.fromkeys(FAMILY, Llama)}
_ADAPTER_FILES = "adapter_config.json", "adapter_model.safetensors"
_BOOKKEEPING = (
    *("architectures", "transformers_version", "transformers.js_config", "task_specific_params"),
    *("dtype", "torch_dtype", "initializer_range", "use_cache", "id2label", "label2id"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)


def load_pretrained(
    name_or_folder: str | os.PathLike[str],
    batch: int | str = "batch",
    seq: int | str = "seq",
    *,
    dropout: bool = True,
    weights: str | None = None,
) -> Graph:
    """A causal language model, from a folder or by its name on the Hugging Face Hub.

    The Graph takes `input_ids` of [batch, seq] and has the output `logits`. Its parameters are trainable,
    and have the names, shapes and values of the files. `dropout=False` trains without the configured dropout.
    What is not of the Llama family or a GPT-2 is imported from `transformers`, if that is installed.
    `weights` of "bf16", "int8" or "nf4" freezes them all, and has Sessions hold the matrices so.
    The values stay in the files until a Session is built.
    """
    if not isinstance(dropout, bool):
        raise InputError(f"load_pretrained needs dropout to be True or False, but got {dropout!r}")
    check_weights(weights)
    g = Graph()
    ids = g.input("input_ids", [batch, seq], "int32")
    source = open_source(name_or_folder)
    try:
        decoder = _decoder(source, dropout)
    except UnknownChoiceError as lacking:
        g = import_model(source, batch, seq, dropout, str(lacking))
        store_weights(g, weights)
        return g
    stored = list_weights(source)
    names = _names(source, decoder, stored)
    g.set_outputs({"logits": decoder.logits(g, ids, names)})
    g._initial |= fitting_weights(source, stored, {name: x.shape for name, x in g.parameters.items()})
    store_weights(g, weights)
    # The parameters lie as they do in PyTorch's files, even where they belong to a Linear.
    provenance_of(g).linear.clear()
    whole = {x: x if x == HEAD else decoder.prefix + x.removeprefix(names.prefix) for x in g.parameters}
    provenance_of(g).base = base_of(source, whole)
    provenance_of(g).tables.add(names.prefix + decoder.table)
    provenance_of(g).generation = read_generation_config(source)
    if decoder.tied:
        provenance_of(g).aliases |= dict.fromkeys(
            {HEAD, names.prefix + decoder.table} - {names.table}, names.table
        )
    return g


def _refuse_adapter(source: Source) -> None:
    """transformers applies one that it finds, so without it this would be another model."""
    if found := source.find_if_reachable(*_ADAPTER_FILES):
        raise DataError(
            f"{source} holds an adapter ({found.name}), which load_pretrained does not apply: load a folder "
            "that has the base model alone, and then call gk.load_adapter"
        )


def _decoder(source: Source, dropout: bool) -> Decoder:
    path = source.find("config.json")
    _refuse_adapter(source)
    if path is None:
        raise DataError(f"{source} has no config.json")
    place = f"the config.json of {source}"
    config = Config(read_json(path), place)
    kind = _DECODERS[config.choice("model_type", _DECODERS)]
    config.only(quantization_config=None, auto_map=None, pruned_heads={}, is_causal=True)
    config.skip(*_BOOKKEEPING)
    decoder = kind(config, dropout)
    if unknown := list(config.unread()):
        log.warning("%s has entries that are no options of its model_type: %s", place, unknown)
    return decoder


def _names(source: Source, decoder: Decoder, stored: dict[str, Stored]) -> Names:
    """A file may hold a tied table under either of its names, or both. A second copy leaves `stored`."""
    prefix = decoder.prefix if any(name.startswith(decoder.prefix) for name in stored) else ""
    table = prefix + decoder.table
    if not decoder.tied or HEAD not in stored:
        return Names(prefix, table)
    if table not in stored:
        return Names(prefix, HEAD)
    if not is_copy(stored[table], stored.pop(HEAD)):
        raise DataError(f"{source} has tie_word_embeddings, but its {HEAD!r} differs from its {table!r}")
    return Names(prefix, table)
