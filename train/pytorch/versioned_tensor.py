"""A tensor whose version also counts the writes through its `.data`."""

import copy
from typing import Any

import torch


class Versioned(torch.Tensor):
    """What is computed from it, copied or saved is a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        vars(torch._C.TensorBase)["data"].__set__(self, other)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self.detach(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)
