import numpy as np
import pytest

from gradkiln.ir import reference
from gradkiln.ir.program import Builder
from gradkiln.ir.state import slots
from gradkiln.ir.types import TensorType
from gradkiln.passes.context import PassContext
from gradkiln.passes.training.fault_guard import guard

from support.plans import SERIAL


@pytest.mark.parametrize("fault", [0, 2])
def test_a_fault_keeps_the_state_but_not_the_outputs(fault):
    b, name = Builder(), slots.parameter("w")
    new = b.slot(name, TensorType((3,))) + 1
    module = b.finish({name: new, slots.output(0): new, slots.FAULT: b.slot("code", TensorType((), "int32"))})
    got = reference.run(guard(module, PassContext(SERIAL)), {name: np.zeros(3), "code": fault})
    assert (got[name] == (0 if fault else 1)).all()
    assert (got[slots.output(0)] == 1).all() and got[slots.FAULT] == fault
