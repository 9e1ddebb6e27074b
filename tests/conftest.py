import functools
import os

import pytest

from gradkiln.backends.devices import survey
from gradkiln.train import trace

BACKENDS = os.environ.get("GRADKILN_TEST_DEVICES", "cpu,vulkan,cuda").split(",")
REQUIRED = os.environ.get("GRADKILN_TEST_REQUIRE", "").split(",")

# Builds, here and in child processes, must not depend on what this machine has been tuned to.
os.environ["GRADKILN_TUNING"] = "off"


@functools.cache
def _problem(backend):
    first = survey(backend)[0]
    return None if first.spec else first.problem


def _need(backend):
    problem = _problem(backend) if backend in BACKENDS else "left out by GRADKILN_TEST_DEVICES"
    if problem:
        (pytest.fail if backend in REQUIRED else pytest.skip)(f"no {backend} device: {problem}")
    return backend


@pytest.fixture(params=BACKENDS)
def device(request):
    """The name of each device present, in turn."""
    return _need(request.param)


@pytest.fixture
def any_device():
    """One device's name, for tests of what does not depend on the back end."""
    return _need(BACKENDS[0])


@pytest.fixture(scope="session")
def need():
    """`need("vulkan")` skips the test, with the reason, where that device is missing."""
    return _need


@pytest.fixture(autouse=True)
def no_trace_is_left():
    yield
    trace.switch(None)
