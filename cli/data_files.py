"""The data behind `gradkiln train --data`: an .npz file, or MNIST-format files."""

import itertools
import logging
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from ..ir.support.checks import listed
from ..ir.support.errors import DataError
from ..ir.support.files import file_errors
from ..train.data.mnist import MnistDataset
from ..train.data.numpy_files import check_unpacked_size, numpy_errors

log = logging.getLogger("gradkiln")

Data = dict[str, np.ndarray] | MnistDataset
_Keys = dict[bool, dict[str, str]]

_SPLITS = dict.fromkeys(("train", "training"), False) | dict.fromkeys(
    ("val", "valid", "validation", "validate", "dev", "eval"), True
)
_SEPARATORS = re.compile(r"[-_./ ]")
# These count only beside a split's name, and only where no array has the input's own name.
_WORDS_FOR_DATA = ("images", "image", "features", "inputs", "input", "data")
_WORDS_FOR_LABELS = ("labels", "label", "targets", "target")
# torchvision keeps its files in ROOT/MNIST/raw.
_PLACES = ("*", "raw/*", "*/raw/*")
_IMAGES = re.compile(r"images([-._])idx3", re.IGNORECASE)


def load_data(
    path: Path,
    inputs: Collection[str],
    label_input: str,
    data_input: str = "x",
    integers: Collection[str] = (),
) -> tuple[Data, Data | None]:
    """The training data, and any that the file sets aside for validation. Test sets are left alone.

    `integers` are the inputs that take them.
    """
    with file_errors(f"cannot read {path}"):
        if path.is_dir():
            return _mnist(_training_images(path)), None
        if not path.is_file():
            raise DataError(f"there is no file or folder at {path}")
        if path.suffix.lower() != ".npz" and _IMAGES.search(path.name):
            return _mnist(path), None
        return _npz(path, inputs, label_input, data_input, integers)


def _training_images(folder: Path) -> Path:
    for place in _PLACES:
        named = (path for path in folder.glob(place) if _IMAGES.search(path.name) and path.name[0] != ".")
        if found := sorted(filter(Path.is_file, named)):
            break
    found = [path for path in found if "train" in path.name.lower()] or found
    if len({str(path).removesuffix(".gz") for path in found}) != 1:
        names = [str(path.relative_to(folder)) for path in found]
        raise DataError(
            f"{folder} should hold one set of training images, such as train-images-idx3-ubyte.gz, "
            f"but has {listed(names)}; --data also takes the file itself"
        )
    return found[0]


def _mnist(images: Path) -> MnistDataset:
    name = _IMAGES.sub(r"labels\1idx1", images.name).removesuffix(".gz")
    candidates = [images.with_name(name), images.with_name(f"{name}.gz")]
    return MnistDataset.load(images, next(filter(Path.is_file, candidates), candidates[0]))


def _spelling(name: str) -> str:
    return _SEPARATORS.sub("", name).casefold()


def _with_splits(stem: str, valid: bool) -> set[str]:
    splits = [split for split in _SPLITS if _SPLITS[split] == valid]
    return {spelt for split in splits for spelt in (split + stem, stem + split)}


def _candidates(
    held: list[str], name: str, letters: list[str], words: Collection[str], valid: bool
) -> list[str]:
    """The arrays that may be meant for an input, which `letters` and `words` also stand for."""
    stems = [_spelling(name), *letters]
    own = set(() if valid else stems).union(*(_with_splits(stem, valid) for stem in stems))
    loose = set[str]().union(*(_with_splits(word, valid) for word in words))
    return [key for key in held if _spelling(key) in own] or [key for key in held if _spelling(key) in loose]


def _keys(path: Path, held: list[str], inputs: Collection[str], label_input: str, data_input: str) -> _Keys:
    """The array for each input, in training and in validation."""
    taken = set(map(_spelling, inputs))
    others = [name for name in inputs if name != label_input]
    data_input = others[0] if len(others) == 1 else data_input
    aliases = {data_input: ("x", _WORDS_FOR_DATA), label_input: ("y", _WORDS_FOR_LABELS)}
    keys: _Keys = {False: {}, True: {}}
    for name, valid in itertools.product(inputs, keys):
        letter, words = aliases.get(name, ("", ()))
        letters = [letter] if letter and letter not in taken else []
        # An array that spells out another input's name is that input's.
        free = [key for key in held if _owner(key, inputs) in (name, None)]
        found = _candidates(free, name, letters, [word for word in words if word not in taken], valid)
        if len(found) > 1:
            raise DataError(f"{path} has two arrays for the input {name!r}: {listed(found)}")
        if found:
            keys[valid][name] = found[0]
    for valid, chosen in keys.items():
        missing = [name for name in inputs if name not in chosen]
        if missing and (chosen or not valid):
            raise DataError(
                f"{path} has no {'validation' if valid else 'training'} array for the input "
                f"{listed(missing)}; it holds {listed(held)}"
            )
    return keys


def _owner(key: str, inputs: Collection[str]) -> str | None:
    stem, _, split = key.rpartition("_")
    return key if key in inputs else stem if stem in inputs and split in _SPLITS else None


def _npz(
    path: Path, inputs: Collection[str], label_input: str, data_input: str, integers: Collection[str]
) -> tuple[Data, Data | None]:
    with open(path, "rb") as file:
        if file.read(2) != b"PK":
            raise DataError(f"{path} is neither an .npz file nor named as MNIST's images are (*images-idx3*)")
    splits: dict[bool, dict[str, np.ndarray]] = {False: {}, True: {}}
    with numpy_errors(path), np.load(path, allow_pickle=False) as archive:
        held = unused = list(archive.files)
        check_unpacked_size(archive, path)
        for valid, keys in _keys(path, held, inputs, label_input, data_input).items():
            unused = [key for key in unused if key not in keys.values()]
            for name, key in keys.items():
                array = archive[key]
                if not isinstance(array, np.ndarray):
                    raise ValueError(f"{key!r} is not an array")
                splits[valid][name] = _whole(array, f"{key!r} in {path}", name) if name in integers else array
    if unused:
        log.warning("not using %s in %s", ", ".join(map(repr, unused)), path)
    return splits[False], splits[True] or None


def _whole(array: np.ndarray, what: str, name: str) -> np.ndarray:
    """Labels that went through a text file or a table of floats are floats."""
    if array.dtype.kind != "f":
        return array
    with np.errstate(invalid="ignore"):
        whole = array.astype("int32")
    if (wrong := array[whole != array]).size:
        raise DataError(f"{what} holds {wrong[0]}, but the input {name!r} takes whole numbers of 32 bits")
    return whole
