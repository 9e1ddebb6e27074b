"""Every error that gradkiln raises on purpose."""


class GradkilnError(Exception):
    """The base of all of gradkiln's errors."""


class GraphError(GradkilnError):
    """A graph is malformed: a repeated name, a tensor from another graph, no outputs."""


class ShapeError(GraphError):
    """An operator got shapes, dtypes or attributes that do not fit."""


class GradientError(GraphError):
    """A gradient was asked for that does not exist."""


class InputError(GradkilnError):
    """An array, name or setting given to a Session, an optimizer or a build is wrong."""


class DataError(GradkilnError):
    """A data set or a stored file cannot be used."""


class TrainingError(GradkilnError):
    """A fit cannot go on, because its loss or its weights are no longer finite."""


class DeviceError(GradkilnError):
    """A device is missing, lost, out of memory, or too small for the model."""


class OutOfMemory(DeviceError):
    """A device refused an allocation."""


class CompileError(GradkilnError):
    """A pass or a code generator broke one of its own rules: a fault in gradkiln."""
