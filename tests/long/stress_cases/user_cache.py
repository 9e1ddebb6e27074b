"""The cache that builds use by default."""

import multiprocessing
import os
import random
import time
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

from gradkiln.ir.support import cache_folder
from gradkiln.ir.support.cache_folder import CacheFolder, cache_path

from .measuring import Result, stays_flat
from .sessions import build, losses

WIDTHS = (31, 32, 33)


def _default_cache(folder: Path) -> CacheFolder:
    """Each process needs this, since importing the long checks turns the cache off."""
    os.environ.pop("GRADKILN_CACHE", None)
    os.environ["XDG_CACHE_HOME"] = str(folder)
    path = cache_path()
    assert path and path.is_relative_to(folder)
    return CacheFolder(path)


def _rounds(device: str, folder: Path, count: int) -> list[list[float]]:
    _default_cache(folder)
    return [losses(device, width=width) for width in WIDTHS * count]


def cache_hits(device: str, folder: Path) -> Result:
    cache = _default_cache(folder)
    expected, files = losses(device), len(cache.files())

    def hit(_: int) -> None:
        assert losses(device) == expected and len(cache.files()) == files

    flat, figures = stays_flat("200 Sessions from the default cache", 200, hit)
    return flat and build(device).from_cache, figures


def cache_bound(device: str, folder: Path) -> Result:
    cache = _default_cache(folder)
    losses(device, width=19)
    cache_folder.MOST_FILES, most = 3 * len(cache.files()), 0
    for width in range(20, 32):
        losses(device, width=width)
        most = max(most, len(cache.files()))
    first, last = (build(device, width=width).from_cache for width in (19, 31))
    return most == cache_folder.MOST_FILES and last and not first, (
        f"13 models leave at most {most} files of {cache_folder.MOST_FILES}; "
        f"the first is {'warm' if first else 'cold'} and the last {'warm' if last else 'cold'}"
    )


def cache_upheaval(device: str, folder: Path) -> Result:
    """Entries are damaged in place, and the folder cleared, under the processes that use it."""
    expected, draw = [losses(device, width=width) for width in WIDTHS], random.Random(0)
    cache, damaged, cleared = _default_cache(folder), 0, 0
    with ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as pool:
        runs = [pool.submit(_rounds, device, folder, 4) for _ in range(4)]
        while wait(runs, 0.5).not_done:
            entries = [file for file in cache.files() if file.kind != cache_folder.PARTIAL]
            if entries and draw.random() < 0.1:
                cleared += 1
                for file in cache.files():
                    cache.remove(file)
            elif entries:
                damaged += 1
                with open(cache.path / draw.choice(entries).name, "r+b") as entry:
                    entry.seek(draw.randrange(entry.seek(0, os.SEEK_END)))
                    entry.write(draw.randbytes(4))
    same = sum(run.result() == expected * 4 for run in runs)
    healed = _rounds(device, folder, 1) == expected and all(build(device, width=x).from_cache for x in WIDTHS)
    return same == 4 and healed and damaged > 0, (
        f"4 processes share a cache that is damaged {damaged} times and cleared {cleared} times: "
        f"{same} match a run without it, and it {'heals' if healed else 'stays broken'}"
    )


def cache_kills(device: str, folder: Path) -> Result:
    """Each process is killed as soon as it has begun a new file."""
    expected = [losses(device, width=width) for width in WIDTHS]
    cache, killed = _default_cache(folder), 0
    for _ in range(6):
        process = multiprocessing.get_context("spawn").Process(target=_rounds, args=(device, folder, 1))
        before = len(cache.files())
        process.start()
        while process.is_alive() and len(cache.files()) == before:
            time.sleep(0.005)
        process.kill()
        process.join()
        killed += process.exitcode != 0
    same = _rounds(device, folder, 1) == expected
    return same and killed > 3, (
        f"{killed} builds are killed as they write; the next give {'the same' if same else 'other'} losses"
    )


CHECKS = cache_hits, cache_bound, cache_upheaval, cache_kills
