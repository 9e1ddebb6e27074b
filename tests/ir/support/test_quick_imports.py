"""What the quick imports assume of TVM and egglog. Each runs in a process that has imported neither."""

import importlib.metadata
import subprocess
import sys

from packaging.requirements import Requirement

from support.paths import ROOT


def printed_by(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_tvm_is_pinned_to_the_release_whose_private_names_are_replaced():
    pin = Requirement(f"apache-tvm=={importlib.metadata.version('apache-tvm')}")
    assert f'"{pin}"' in (ROOT / "pyproject.toml").read_text()


REGISTERED = """
import tvm, tvm.relax, tvm_ffi.registry
from tvm.tirx.script.builder import ir

print(sorted(name for name in tvm_ffi.registry.list_global_func_names() if "disco" not in name))
print(sorted(tvm.ir.Op.list_op_names()))
print(tvm.backend.is_loaded("cuda"), ir._register_script_namespace_printer_names.__module__)
"""


def test_tvm_is_left_as_a_plain_import_leaves_it():
    quick = "from gradkiln.ir.support.imports import import_compiler; import_compiler()"
    plain = "import sys; sys.modules['torch'] = None"  # which only saves time
    assert printed_by(quick + REGISTERED) == printed_by(plain + REGISTERED)


EGGLOG = """
import sys
from gradkiln.ir.support.imports import import_egglog

bindings = import_egglog()
print("egglog" in sys.modules)
import egglog
from egglog import bindings as theirs

print(theirs is bindings, egglog.EGraph().extract(egglog.i64(2) + 3).value)
"""


def test_egglogs_bindings_load_alone_and_then_serve_the_rest_of_it():
    assert printed_by(EGGLOG) == "False\nTrue 5\n"
