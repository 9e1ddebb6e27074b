import json

from gradkiln.cli import main
from gradkiln.ir.support.cache_folder import KERNEL, PLAN, CacheFolder, Stored


def test_it_shows_and_clears_only_its_own_files(user_cache, capsys):
    def shown(*options):
        assert main(["cache", "--json", *options]) == 0
        found = json.loads(capsys.readouterr().out)
        assert found["folder"] == str(user_cache)
        return found["plans"], found["kernels"], found["bytes"], found["removed_bytes"]

    assert shown("--clear") == (0, 0, 0, 0) and not user_cache.exists()
    folder = CacheFolder(user_cache)
    folder.prepare()
    for key, kind in enumerate([PLAN, KERNEL, KERNEL]):
        folder.write(kind, key, Stored(None, [b"code"]))
    (user_cache / f"{'0' * 64}.killed_1.partial").write_bytes(b"half")
    nbytes = sum(path.stat().st_size for path in user_cache.iterdir())
    others = [user_cache / "my.plan", user_cache.with_name("tuning.jsonl")]
    for path in others:
        path.write_text("mine")
    assert shown() == (1, 2, nbytes, 0)
    assert shown("--clear") == (0, 0, 0, nbytes)
    assert list(user_cache.iterdir()) == others[:1] and others[1].exists()


def test_it_says_why_builds_do_without(user_cache, capsys, monkeypatch):
    user_cache.mkdir(parents=True)
    user_cache.chmod(0o777)
    assert main(["cache"]) == 0 and "other users may write" in capsys.readouterr().out
    user_cache.rmdir()
    user_cache.touch()
    assert main(["cache"]) == 1 and "cannot read the cache" in capsys.readouterr().err
    monkeypatch.setenv("GRADKILN_CACHE", "off")
    assert main(["cache", "--clear"]) == 0 and "is off" in capsys.readouterr().out
