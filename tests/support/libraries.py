"""An exported shared library, called as C would call it."""

import ctypes

import numpy as np

from gradkiln.deploy.c.library import prefix

# After each array, so that a write past its end shows.
_GUARD = 64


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
