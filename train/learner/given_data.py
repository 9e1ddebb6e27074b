"""The forms in which a Learner takes data."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...ir.support.checks import type_name
from ...ir.support.errors import InputError
from ..data.loader import DataLoader, sampler_of
from ..data.mnist import MnistDataset
from .settings import Settings

log = logging.getLogger("gradkiln")


def as_loader(data: Any, settings: Settings, shuffle: bool, seed: int) -> DataLoader:
    batch = settings.batch_size
    if isinstance(data, DataLoader):
        if shuffle and batch not in (None, data.batch_size):
            log.warning("the loader's batch size, %d, replaces the config's, %d", data.batch_size, batch)
        return data
    if batch is None or not isinstance(data, MnistDataset | Mapping | tuple | np.ndarray):
        arrays = "" if batch is None else ", a dict of arrays or (data, labels)"
        raise InputError(f"fit needs a gk.DataLoader{arrays}, but got {type_name(data)}")
    if isinstance(data, MnistDataset):
        loader = data.loader(1, shuffle=shuffle, seed=seed)
    else:
        loader = DataLoader(as_batch(data, settings), batch_size=1, shuffle=shuffle, seed=seed)
    # Set afterwards, because whether a short batch will do is for the graph to say.
    sampler_of(loader).batch_size = batch
    return loader


def as_batch(batch: Any, settings: Settings) -> Any:
    if isinstance(batch, np.ndarray):
        return {settings.data_input: batch}
    if not isinstance(batch, tuple | list):
        return batch
    if len(batch) != 2:
        raise InputError(
            f"a {type(batch).__name__} stands for (data, labels), but this one has {len(batch)} items"
        )
    return {settings.data_input: batch[0], settings.label_input: batch[1]}
