"""A model's generation_config.json. A Generator checks its entries, since training needs none of them."""

from typing import Any

from .source import Source, read_json


def read_generation_config(source: Source) -> dict[str, Any]:
    path = source.find_if_reachable("generation_config.json")
    return read_json(path) if path else {}
