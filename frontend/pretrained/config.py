"""Reading a config.json, with an account of the options that were never read."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ...ir.support.errors import DataError
from ..arguments import INT_MAX

MOST_LAYERS = 1024

# transformers' names, and those of gk.nn.
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class UnknownChoiceError(DataError):
    """A kind of model, or of one of its parts, that transformers may have although gradkiln does not."""


class Config:
    """Each reader gives `default` for an option that is absent or null, and refuses a wrong value by name."""

    def __init__(self, options: Mapping[str, Any], place: str, prefix: str = "") -> None:
        self._options, self._place, self._prefix = options, place, prefix
        self._read: set[str] = set()
        self._sections: list[Config] = []

    def __contains__(self, key: str) -> bool:
        return key in self._options

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return default if self._options.get(key) is None else self._options[key]

    def need(self, holds: bool, key: str, what: str, error: type[DataError] = DataError) -> None:
        if not holds:
            given = f"{self._options[key]!r:.200}" if key in self else "missing"
            raise error(f"{self._place}: {self._prefix}{key} is {given}, but {what}")

    def either(self, key: str, otherwise: str) -> str:
        """Which of two names for one option counts. The other is overruled."""
        self.skip(key, otherwise)
        return otherwise if self.get(key) is None else key

    def whole(self, key: str, default: int | None = None, most: int = INT_MAX, least: int = 1) -> int:
        value = self.get(key, default)
        fits = type(value) is int and least <= value <= most
        self.need(fits, key, f"it must be an integer from {least} to {most:,}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        self.need(type(value) in (int, float) and 0 < value < 1e38, key, "it must be a positive number")
        return float(value)

    def probability(self, key: str, default: float) -> float:
        value = self.get(key, default)
        self.need(type(value) in (int, float) and 0 <= value <= 1, key, "it must be a number from 0 to 1")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        self.need(isinstance(value, bool), key, "it must be true or false")
        return value

    def choice(self, key: str, known: Collection[str], default: str | None = None) -> str:
        value = self.get(key, default)
        what = f"gradkiln implements {', '.join(known)}"
        self.need(isinstance(value, str), key, what)
        self.need(value in known, key, what, UnknownChoiceError)
        return value

    def activation(self, key: str, default: str) -> str:
        return _ACTIVATIONS[self.choice(key, _ACTIVATIONS, default)]

    def only(self, **usual: Any) -> None:
        """Options that are implemented at one value alone."""
        for key, value in usual.items():
            self.need(self.get(key, value) == value, key, "gradkiln does not implement that")

    def skip(self, *keys: str) -> None:
        """Options that have no bearing on the logits or their gradients."""
        self._read.update(keys)

    def section(self, key: str) -> "Config":
        options = self.get(key, {})
        self.need(isinstance(options, dict), key, "it must be an object")
        self._sections.append(Config(options, self._place, f"{key}."))
        return self._sections[-1]

    def unread(self) -> Iterator[str]:
        for key, value in self._options.items():
            if key not in self._read and value is not None and not key.startswith("_"):
                yield self._prefix + key
        for section in self._sections:
            yield from section.unread()
