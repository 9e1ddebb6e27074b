"""Any other causal language model of transformers, by tracing the code of the installed package."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...ir.dtypes import DTYPES
from ...ir.support.checks import listed
from ...ir.support.errors import DataError, GraphError
from ..graph import Graph
from ..importers import from_torch
from ..provenance import provenance_of
from .config import MOST_LAYERS, Config
from .generation_config import read_generation_config
from .source import Source, base_of, read_json
from .weights import Stored, list_weights

log = logging.getLogger("gradkiln")

_EXAMPLE_SIZES = 2, 7
_OFFLINE = {"trust_remote_code": False, "local_files_only": True}


def import_model(source: Source, batch: int | str, seq: int | str, dropout: bool, lacking: str) -> Graph:
    """`lacking` says why it is none of gradkiln's own models."""
    try:
        import torch
        import transformers
    except ImportError as error:
        raise DataError(
            f"{lacking}. Others are imported, but {error.name} did not load: pip install torch transformers"
        ) from None
    base = base_of(source, {})
    config = _configuration(source, base.folder, lacking)
    model, in_files = _without_values(source, config, list_weights(source))
    if not dropout:
        # Parts that are in eval() within a module that trains stay so.
        model.training = True
    sizes = batch, seq
    shape = [usual if isinstance(x, str) else x for x, usual in zip(sizes, _EXAMPLE_SIZES, strict=True)]
    vocabulary = model.get_input_embeddings().weight.shape[0]
    ids = torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0))
    axes = {axis: size for axis, size in enumerate(sizes) if isinstance(size, str)}
    example = {"input_ids": ids, "use_cache": False, "return_dict": True}
    try:
        g = from_torch(model, example, named_sizes={"input_ids": axes})
    except GraphError as error:
        for axis, keyword in enumerate(("batch", "seq")):
            if f"axis {axis} of 'input_ids'" in str(error):
                raise GraphError(
                    f"{source} cannot take {keyword}={sizes[axis]!r}, since {type(model).__name__} fixes "
                    f"that size, as a Python loop over it does: give load_pretrained an int as {keyword}"
                ) from error
        raise
    if changed := [name for name, values in in_files.items() if g._initial.get(name) is not values]:
        raise DataError(f"{source} cannot be imported, since its forward pass changes {changed[0]!r}")
    assert isinstance(g.outputs, dict)
    g.set_outputs({"logits": g.outputs["logits"]})
    provenance_of(g).base = base._replace(names={name: name for name in g.parameters})
    provenance_of(g).generation = read_generation_config(source)
    log.info("%s was imported from transformers %s, since %s", source, transformers.__version__, lacking)
    return g


def _configuration(source: Source, folder: Path, lacking: str) -> Any:
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    given = Config(read_json(folder / "config.json"), f"the config.json of {source}")
    if given.get("model_type") not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise DataError(
            f"{lacking}, and transformers {transformers.__version__} has no causal language model of that "
            "type. Code that comes with a model is never run"
        )
    # With the second, transformers would read other weights than these.
    given.only(quantization_config=None, transformers_weights=None)
    given.whole("num_hidden_layers", 1, MOST_LAYERS)
    if given.get("auto_map"):
        log.warning("%s comes with code, which is not run: transformers' own is used instead", source)
    try:
        return transformers.AutoConfig.from_pretrained(folder, **_OFFLINE)
    # It checks a configuration with errors of every class.
    except Exception as error:
        raise DataError(f"{lacking}, and transformers cannot read it: {error}") from error


def _without_values(
    source: Source, config: Any, stored: Mapping[str, Stored]
) -> tuple[Any, dict[str, Stored]]:
    """The model, and those of its weights that stay in their files, as transformers does not convert them.

    Zeros that were never written, and so take no memory, stand in for those.
    """
    import torch

    from ..importers.pytorch.weights import take_values_from

    read = {name for name, x in stored.items() if x.dtype not in DTYPES or len(x.shape) < 2 or 0 in x.shape}
    while True:
        zeros = {
            name: torch.from_numpy(np.zeros(x.shape, "float32"))
            for name, x in stored.items()
            if name not in read
        }
        model = _loaded(source, config, zeros | {name: _values(name, stored[name]) for name in read})
        held = {(x.data_ptr(), x.shape, x.stride()): x for x in model.parameters()}
        found = {name: held.get((x.data_ptr(), x.shape, x.stride())) for name, x in zeros.items()}
        changed = {stored[name].shape for name, x in found.items() if x is None or zeros[name]._version}
        if not changed:
            homes = {id(x): stored[name] for name, x in found.items()}
            for name, parameter in found.items():
                take_values_from(parameter, stored[name])
            return model, {name: homes[id(x)] for name, x in model.named_parameters() if id(x) in homes}
        # All of that shape, since transformers ties two weights only if their values are equal.
        read |= {name for name in zeros if stored[name].shape in changed}
        del model, held, found


def _values(name: str, stored: Stored) -> Any:
    import safetensors

    with safetensors.safe_open(stored.file.path, "pt") as file:
        # A copy, so that the model does not depend on the file.
        return file.get_tensor(name).clone()


def _loaded(source: Source, config: Any, tensors: dict[str, Any]) -> Any:
    """transformers renames, joins and ties them, and opens no file."""
    import torch
    import transformers

    kind: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    # Of a model that also reads images, the class may be that of its text alone.
    if kind.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    try:
        model, found = kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=torch.float32,
            # The defaults, since a configuration may name kernels that would be fetched from the Hub.
            attn_implementation=None,
            experts_implementation=None,
            use_kernels=False,
            output_loading_info=True,
            **_OFFLINE,
        )
    except Exception as error:
        raise DataError(f"transformers cannot load {source}: {type(error).__name__}: {error}") from error
    # transformers would go on with random values.
    if missing := sorted(found["missing_keys"]):
        raise DataError(f"the weights of {source} do not fit its config.json\n  missing: {listed(missing)}")
    return model
