"""Whether something that PyTorch does not know of, such as a NumPy array, may own a tensor's memory."""

from pathlib import Path

import torch

_MAPPINGS = Path("/proc/self/maps")


def may_have_other_owner(x: torch.Tensor) -> bool:
    return not (x.untyped_storage().resizable() or _is_from_allocator(x) or _is_in_file(x.data_ptr()))


def _is_from_allocator(x: torch.Tensor) -> bool:
    """As after `torch.load`. Only such memory can be shared until it is written."""
    try:
        torch._lazy_clone(x.detach())
    except RuntimeError:
        return False
    # The clone is gone, so this takes the memory back as it is.
    x.data_ptr()
    return True


def _is_in_file(address: int) -> bool:
    """Mapped for this process alone, as `from_pretrained` leaves weights."""
    for line in _MAPPINGS.read_text(errors="replace").splitlines() if _MAPPINGS.exists() else ():
        span, rights, _, _, inode, *_ = line.split()
        start, stop = (int(each, 16) for each in span.split("-"))
        if start <= address < stop:
            return rights.endswith("p") and inode != "0"
    return False
