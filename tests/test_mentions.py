"""The files, folders and modules that the docs and the source name must exist."""

import re

from gradkiln.ir.support.source_tree import PACKAGES

from support.paths import DOCS, EXAMPLES, ROOT, TESTS

FILES = [
    path
    for folder in (*PACKAGES, "benchmarks", "docs", "examples", "tests")
    for path in (ROOT / folder).rglob("*")
    if path.is_file() and "__pycache__" not in path.parts
] + [ROOT / name for name in ("README.md", "CHANGELOG.md", "Makefile", "__init__.py")]
TEXTS = {path: path.read_text() for path in FILES if path.suffix in (".py", ".md", ".egg", "")}
# Tests make up the names of files. The long checks have a usage text, as the benchmarks do.
PROSE = {path: text for path, text in TEXTS.items() if TESTS not in path.parents or "long" in path.parts}
USERS_OWN = {"model.py", "train.py", "file.py", "raw", "tensorboard", "checkpoints"}


def endings(path):
    parts = path.relative_to(ROOT).parts
    return {"/".join(parts[start:]) for start in range(len(parts))}


def test_every_file_and_folder_that_is_mentioned_exists():
    places = {place for path in FILES for place in (path, *path.parents) if ROOT in place.parents}
    known = USERS_OWN.union(*map(endings, places))
    mentions = [
        (path.name, file or folder)
        for path, text in PROSE.items()
        for file, folder in re.findall(r"(\w[\w/-]*\.(?:py|md|egg))\b(?!\()|`(\w[\w/]*)/`", text)
    ]
    assert len(mentions) > 100
    assert [(page, name) for page, name in mentions if name not in known] == []


def test_every_module_that_a_command_runs_exists():
    found = {
        name for text in PROSE.values() for name in re.findall(r"-m ((?:benchmarks|tests)[\w.]*\w)", text)
    }
    assert found
    assert [name for name in found if not (ROOT / f"{name.replace('.', '/')}.py").exists()] == []


def test_the_index_lists_every_page():
    listed = re.findall(r"\]\((\w[^)#]*)", (DOCS / "README.md").read_text())
    pages = {page.relative_to(DOCS).as_posix() for page in DOCS.rglob("*.md")}
    assert pages.difference(listed) == {"README.md"}


def test_no_test_is_skipped_for_want_of_our_own_code():
    skippable = {name for text in TEXTS.values() for name in re.findall(r"importorskip\(\s*\"(\w+)", text)}
    assert "torch" in skippable
    # The folders that tests put on the path.
    own = {path.stem for folder in (ROOT, TESTS, EXAMPLES) for path in folder.iterdir()}
    assert not skippable & {"gradkiln", *own}
