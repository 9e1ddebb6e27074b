"""Any other causal language model of transformers, by tracing the code of the installed package."""

import logging
from pathlib import Path
from typing import Any

from ...ir.support.errors import DataError
from ..graph import Graph
from ..importers import from_torch
from ..provenance import provenance_of
from .config import MOST_LAYERS, Config
from .generation_config import read_generation_config
from .source import Source, base_of, read_json
from .weights import list_weights

log = logging.getLogger("gradkiln")

_EXAMPLE_SIZES = 2, 7
_OFFLINE = {"trust_remote_code": False, "local_files_only": True}
_NAMES_SHOWN = 20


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
    # Fetches the files, and refuses all but safetensors before transformers sees any.
    list_weights(source)
    model = _loaded(source, base.folder, config)
    if not dropout:
        # Parts that are in eval() within a module that trains stay so.
        model.training = True
    sizes = batch, seq
    shape = [usual if isinstance(x, str) else x for x, usual in zip(sizes, _EXAMPLE_SIZES, strict=True)]
    vocabulary = model.get_input_embeddings().weight.shape[0]
    ids = torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0))
    axes = {axis: size for axis, size in enumerate(sizes) if isinstance(size, str)}
    example = {"input_ids": ids, "use_cache": False, "return_dict": True}
    g = from_torch(model, example, named_sizes={"input_ids": axes})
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
    # The second would make transformers read another file than those that were checked.
    given.only(quantization_config=None, transformers_weights=None)
    given.whole("num_hidden_layers", 1, MOST_LAYERS)
    if given.get("auto_map"):
        log.warning("%s comes with code, which is not run: transformers' own is used instead", source)
    try:
        return transformers.AutoConfig.from_pretrained(folder, **_OFFLINE)
    # It checks a configuration with errors of every class.
    except Exception as error:
        raise DataError(f"{lacking}, and transformers cannot read it: {error}") from error


def _loaded(source: Source, folder: Path, config: Any) -> Any:
    import torch
    import transformers

    try:
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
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
        more = len(missing) - _NAMES_SHOWN
        raise DataError(
            f"the weights of {source} do not fit its config.json\n  missing: {missing[:_NAMES_SHOWN]}"
            + f" and {more} more" * (more > 0)
        )
    return model
