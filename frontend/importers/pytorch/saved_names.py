"""The names that a module's state_dict has beyond its Graph's parameters."""

from typing import Any

import torch

from ...graph import Graph
from ...provenance import provenance_of
from ..common.refusals import Refusals
from ..torch_names import COUNT_OF_BATCHES, Shared, digest
from .shared_memory import views_among


def note_saved_names(g: Graph, module: Any) -> None:
    saved = {name: x for name, x in module.state_dict(keep_vars=True).items() if isinstance(x, torch.Tensor)}
    owners = {_place(x): name for name, x in saved.items() if name in g._parameters}
    storages = {place[0] for place in owners}
    for name, x in saved.items():
        if name in g._parameters or name.rpartition(".")[2] == COUNT_OF_BATCHES:
            continue
        if _place(x) in owners:
            provenance_of(g).aliases[name] = owners[_place(x)]
        elif _place(x)[0] in storages:
            # A view of a parameter, which the file holds too.
            provenance_of(g).fixed[name] = None
        else:
            provenance_of(g).fixed[name] = digest(x.detach().cpu().double().numpy())
    parts = module.named_modules(remove_duplicate=False)
    provenance_of(g).tables |= {f"{path}.weight" for path, x in parts if isinstance(x, torch.nn.Embedding)}
    names: dict[Any, str] = {}
    for name, x in (*module.named_parameters(), *saved.items()):
        names.setdefault(x, name)
    for x, (owner, _) in views_among(names, Refusals()).items():
        if names[x] not in g._parameters and names[owner] in g._parameters:
            offset = (x.data_ptr() - owner.data_ptr()) // x.element_size()
            provenance_of(g).shared[names[x]] = Shared(
                names[owner], owner.stride(), offset, tuple(x.shape), x.stride()
            )


def _place(x: Any) -> tuple[Any, ...]:
    return x.untyped_storage().data_ptr(), x.storage_offset(), x.shape, x.stride()
