"""Seeded damage to a file's bytes, to its words, and to the values in its JSON."""

import copy
import json
import os
import random
import re

import gradkiln as gk

# A longer search: GRADKILN_TEST_MUTATIONS=20000
COUNT = int(os.environ.get("GRADKILN_TEST_MUTATIONS", "120"))

_VALUES = [None, True, -1, 0, 2**31, 2**70, 10**400, 0.5, float("nan"), float("inf"), "", "x", "\ud800"]
_VALUES += [[], [[]], [1, "x"], {}, {"x": None}]
_WORDS = ["-1", "0", "1e999", "9" * 20, "9" * 400, "nan", "null", "true", "[]", "{}", "{[]: 1}", "()", "x"]
_WORDS += ["'\\0'", "1979-05-27", "1j", "cosine", "chain([], [])", "**x", "(", '"', "\xe9", "1e-320"]


def of_bytes(good, count=COUNT):
    rng = random.Random(0)
    for _ in range(count):
        data = bytearray(good)
        for _ in range(rng.randint(1, 3)):
            at, size = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 4, 8])
            new = rng.choice([rng.randbytes(size), b"\xff" * size, b"\0" * size, bytes([rng.randrange(16)])])
            data[at : at + rng.choice([len(new)] * 6 + [0, 20, len(data)])] = new
        yield bytes(data)


def of_words(good, count=COUNT):
    rng = random.Random(0)
    for _ in range(count):
        pieces = re.split(r"([\w.]+)", good)
        for _ in range(rng.randint(1, 2)):
            pieces[rng.randrange(1, len(pieces), 2)] = rng.choice(_WORDS)
        yield "".join(pieces)


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


def of_values(good, count=COUNT):
    rng = random.Random(0)
    for _ in range(count):
        changed = copy.deepcopy(good)
        holder, key = rng.choice(list(_places(changed)))
        holder[key] = rng.choice(_VALUES)
        if rng.random() < 0.1:
            del holder[key]
        yield changed


def of_json(good, count=COUNT):
    """Files with each of those kinds of damage."""
    text = json.dumps(good)
    texts = [*of_words(text, count), *map(json.dumps, of_values(good, count))]
    return [*of_bytes(text.encode(), count), *map(str.encode, texts)]


def tensor_header(data):
    """That of a safetensors file, and the bytes after it."""
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def tensor_file(header, body):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def of_tensor_headers(good):
    header, body = tensor_header(good)
    return [tensor_file(changed, body) for changed in of_values(header)]


def refusals(read, mutants):
    """How many `read` refuses. Any error that is not gradkiln's fails the test."""
    refused, foreign = 0, {}
    for mutant in mutants:
        try:
            read(mutant)
        except gk.GradkilnError:
            refused += 1
        except Exception as error:
            foreign[repr(error)[:70]] = repr(mutant)[:300]
    assert not foreign, "\n".join(f"{error} from {mutant}" for error, mutant in foreign.items())
    return refused
