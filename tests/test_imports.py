"""How the source's files may depend on one another."""

import ast
import graphlib

from support.paths import ROOT

LAYERS = {"ir": 0, "frontend": 1, "passes": 1, "backends": 1, "train": 2, "deploy": 3, "tools": 3, "cli": 4}
TREES = {
    path.relative_to(ROOT): ast.parse(path.read_text(encoding="utf-8"))
    for package in LAYERS
    for path in (ROOT / package).rglob("*.py")
}
FILES = {path.with_suffix("").parts[: -1 if path.stem == "__init__" else None]: path for path in TREES}

# Underscore names of Python's, PyTorch's and TVM's, which have no public form.
FOREIGN = {
    "_replace",
    "_asdict",
    "_fields",
    "_make",
    "_exit",
    "_assert_async",
    "_getframe",
    "_update_type",
    "_autoload_backends",
    "_get_convert_map",
    # For working in a model's own tensors.
    "_C",
    "_cdata",
    "_cuda_getCurrentRawStream",
    "_disabled_torch_function_impl",
    "_DisableTorchDispatch",
    "_foreach_add_",
    "_foreach_copy_",
    "_lazy_clone",
    "_make_wrapper_subclass",
    "_opt_called",
    "_storage_Use_Count",
    "_swap_tensor_impl",
    "_use_count",
    "_version",
    # For the timeout of a process group.
    "_device_types",
    "_get_backend",
    "_timeout",
}


def at_run_time(node):
    yield node
    for_types = isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")
    for child in node.orelse if for_types else ast.iter_child_nodes(node):
        yield from at_run_time(child)


def imported(path, nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("gradkiln") for alias in node.names), path
        elif isinstance(node, ast.ImportFrom) and not node.level:
            assert not node.module.startswith("gradkiln"), f"{path} should import relatively"
        elif isinstance(node, ast.ImportFrom):
            base = (*path.parts[: -node.level], *(node.module.split(".") if node.module else ()))
            yield from (FILES.get((*base, alias.name)) or FILES[base] for alias in node.names)


def test_imports_point_one_way():
    for path, tree in TREES.items():
        own = path.parts[0]
        for other in imported(path, ast.walk(tree)):
            assert other.parts[0] == own or LAYERS[other.parts[0]] < LAYERS[own], f"{path} imports {other}"


def test_no_files_import_each_other_in_a_circle():
    needs = {path: set(imported(path, at_run_time(tree))) for path, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(TREES)


def is_self(node):
    return getattr(node.func if isinstance(node, ast.Call) else node, "id", None) in ("self", "cls", "super")


def declared(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
            yield node.attr
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id


def reached(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not is_self(node.value):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and node.level:
            yield from (alias.name for alias in node.names)


def test_underscore_names_stay_in_their_file():
    """Graph and Tensor hide theirs from users, and share them with the rest of the front end."""
    of_graphs = {
        name
        for parts, path in FILES.items()
        if parts[:2] in {("frontend", each) for each in ("graph", "recorder", "tensor", "operators")}
        for name in declared(TREES[path])
    }
    strays = {}
    for path, tree in TREES.items():
        if path.parts[:3] == ("frontend", "importers", "pytorch"):
            continue  # Tracing needs many of PyTorch's.
        allowed = FOREIGN | set(declared(tree)) | (of_graphs if path.parts[0] == "frontend" else set())
        private = {name for name in reached(tree) if name.startswith("_") and not name.endswith("__")}
        if private - allowed:
            strays[str(path)] = private - allowed
    assert strays == {}
