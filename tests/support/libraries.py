"""An exported shared library, called as C would call it."""

import ctypes
import os

import numpy as np

from gradkiln.deploy.c.library import prefix

# After each array, so that a write past its end shows.
_GUARD = 64
FINDS_DRIVER = {
    name: os.environ[name] for name in ("LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES") if name in os.environ
}


def pointers(arrays):
    return (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))


class Library:
    """Of a graph whose outputs are float32."""

    def __init__(self, path):
        self._library, self._prefix, self._model = ctypes.CDLL(str(path)), prefix(path), ctypes.c_void_p()
        assert self.call("open", ctypes.byref(self._model), 1) == 0

    def call(self, function, *arguments, gives=ctypes.c_int):
        function = getattr(self._library, f"{self._prefix}_{function}")
        function.restype = gives
        return function(*arguments)

    def names(self, kind):
        found = []
        while (name := self.call(f"{kind}_name", len(found), gives=ctypes.c_char_p)) is not None:
            found.append(name.decode())
        return found

    def _sizes(self, sizes):
        return (ctypes.c_int64 * len(sizes))(*(sizes[name] for name in self.names("size")))

    def problem(self, sizes):
        text = self.call("size_problem", self._sizes(sizes), gives=ctypes.c_char_p)
        return text and text.decode()

    def run(self, sizes, inputs):
        """The status, and the outputs as flat arrays."""
        given = [np.ascontiguousarray(inputs[name]) for name in self.names("input")]
        counts = [
            max(self.call("output_elements", n, self._sizes(sizes), gives=ctypes.c_int64), 0)
            for n in range(len(self.names("output")))
        ]
        outputs = [np.full(count + _GUARD, 7, "float32") for count in counts]
        status = self.call("run", self._model, self._sizes(sizes), pointers(given), pointers(outputs))
        assert all((output[-_GUARD:] == 7).all() for output in outputs)
        return status, [output[:-_GUARD] for output in outputs]

    def close(self):
        self.call("close", self._model)


ON_TOKEN = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int32)


class _Options(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_float) for name in ("temperature", "top_p", "repetition_penalty")),
        *(("top_k", ctypes.c_int32), ("seed", ctypes.c_uint32)),
        *(("stop", ctypes.c_void_p), ("stop_count", ctypes.c_int64)),
        *(("sizes", ctypes.c_void_p), ("inputs", ctypes.c_void_p)),
        *(("on_token", ON_TOKEN), ("user", ctypes.c_void_p)),
    )


class GeneratorLibrary(Library):
    def generate(self, prompts, count, stop=None, sizes=None, inputs=None, **settings):
        """The status, and the texts."""
        options, stops = self.call("default_options", gives=_Options), np.array(stop or [], "int32")
        if stop is not None:
            settings |= {"stop": stops.ctypes.data, "stop_count": len(stop)}
        if inputs:
            held = self._sizes(sizes), pointers([inputs[name] for name in self.names("input")])
            settings |= dict(zip(("sizes", "inputs"), map(ctypes.addressof, held), strict=True))
        for name, value in settings.items():
            setattr(options, name, value)
        prompts, rows = [np.array(each, "int32") for each in prompts], len(prompts)
        lengths, counts = np.array(list(map(len, prompts))), np.zeros(rows, "int64")
        tokens = np.full(rows * count + _GUARD, -7, "int32")
        status = self.call(
            "generate",
            *(self._model, ctypes.c_int64(rows), pointers(prompts), lengths.ctypes, ctypes.c_int64(count)),
            *(ctypes.byref(options), tokens.ctypes, counts.ctypes),
        )
        assert (tokens[-_GUARD:] == -7).all()
        return status, [tokens[row * count :][:n].tolist() for row, n in enumerate(counts)]
