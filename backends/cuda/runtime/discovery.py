"""Finding CUDA devices. The bindings are an extra, so they are imported only here and below."""

import functools
import glob

from ....ir.device import DeviceSpec
from ....ir.support.errors import DeviceError
from ...runtime import Device, DeviceInfo
from .. import versions

_OLDEST_DRIVER, _OLDEST_BINDINGS = 12040, 12090
_CARD_FILES = "/dev/nvidia[0-9]*"
# Drivers still run older cards, but NVRTC 13 compiles for none of them.
_OLDEST_CARD = 75

# The most shared memory that a block can ask for, where that is more than the 99 KiB of other recent cards.
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}


def spec_for(arch: str, name: str = "", cores: int = 132, bytes_per_us: float = 3e6) -> DeviceSpec:
    level = int(arch.removeprefix("sm_"))
    return DeviceSpec(
        backend="cuda",
        name=name or arch,
        arch=arch,
        cores=cores,
        launch_us=2.0,
        bytes_per_us=round(0.8 * bytes_per_us, -4),
        flops_per_us=cores * 2.3e5,
        branches=True,
        tensor_cores="wgmma" if level == 90 else "mma" if level >= 80 else "",
        dynamic_shared_bytes=_SHARED_KIB.get(level, 99 if level >= 80 else 0) * 1024,
    )


def _require_bindings(driver: int) -> None:
    remedy = f"install gradkiln's `{versions.EXTRAS[versions.newest_cuda()]}` extra"
    try:
        from .driver import cu
    except ImportError:
        raise DeviceError(f"cuda-bindings is not installed; {remedy}") from None
    if cu.CUDA_VERSION < _OLDEST_BINDINGS:
        raise DeviceError(f"cuda-bindings is for CUDA {_dotted(cu.CUDA_VERSION)}, older than 12.9; {remedy}")
    if driver // 1000 < cu.CUDA_VERSION // 1000:
        raise DeviceError(
            f"cuda-bindings is for CUDA {cu.CUDA_VERSION // 1000} and the driver for {_dotted(driver)}; "
            f"{remedy}, or a driver of version 580 or later"
        )


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _specs() -> list[DeviceSpec]:
    if not (driver := versions.driver_version()):
        return []
    if driver < _OLDEST_DRIVER:
        raise DeviceError(f"the driver is for CUDA {_dotted(driver)}; install version 550 or later")
    _require_bindings(driver)
    from .driver import attribute, checked, cu

    started = cu.cuInit(0)
    if started[0] == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        return []
    checked(started)

    def describe(index: int) -> DeviceSpec:
        device = checked(cu.cuDeviceGet(index))
        get = functools.partial(attribute, device)
        return spec_for(
            f"sm_{get('COMPUTE_CAPABILITY_MAJOR')}{get('COMPUTE_CAPABILITY_MINOR')}",
            checked(cu.cuDeviceGetName(128, device)).split(b"\0")[0].decode(),
            get("MULTIPROCESSOR_COUNT"),
            get("MEMORY_CLOCK_RATE") * get("GLOBAL_MEMORY_BUS_WIDTH") / 4000 or 2e5,
        )

    return [describe(index) for index in range(checked(cu.cuDeviceGetCount()))]


def _info(index: int, spec: DeviceSpec) -> DeviceInfo:
    level = int(spec.arch.removeprefix("sm_"))
    if level >= _OLDEST_CARD:
        return DeviceInfo(f"cuda:{index}", spec)
    problem = f"{spec.name} has compute capability {level / 10}, and gradkiln needs 7.5: try vulkan"
    return DeviceInfo(f"cuda:{index}", problem=problem)


def survey(backend: str) -> list[DeviceInfo]:
    try:
        found = [_info(index, spec) for index, spec in enumerate(_specs())]
    except DeviceError as error:
        return [DeviceInfo("cuda", problem=str(error))]
    if found or versions.driver_library():
        return found or [DeviceInfo("cuda", problem="the driver sees no GPU", absent=True)]
    problem = "there is no NVIDIA driver; install version 580 or later"
    return [DeviceInfo("cuda", problem=problem, absent=not glob.glob(_CARD_FILES))]


def open_device(backend: str, index: int) -> Device:
    found = survey(backend)
    spec = found[index].spec if index < len(found) else None
    if spec is None:
        # An entry with no number stands for all the cards.
        problem = next((info.problem for info in found if info.name in ("cuda", f"cuda:{index}")), "")
        reason = problem or f"the devices are {', '.join(info.name for info in found)}"
        raise DeviceError(f"cuda:{index} is not available: {reason}")
    from .device import CudaDevice

    return CudaDevice(index, spec)
