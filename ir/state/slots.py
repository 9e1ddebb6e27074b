"""The names of the memory that a Session owns and its plans share."""

SEED = "seed"  # int32 scalar
DRAWS = "draws"  # int32 scalar; a program that draws random numbers reads it and adds one
FAULT = "fault"  # int32 scalar; set to the code of an index that was found out of range
FAULT_ELSEWHERE = 2**31 - 1  # the code of a fault that only another rank met
SIZES = "sizes"  # int32 vector; the true values of the names that a plan has bounds for, in their order
SAMPLES = "samples"  # float32 scalar; how many the batch has, where that is such a size
INPUTS = "input:"  # how the names of inputs start
PARAMETERS = "parameter:"  # how the names of parameters start
GRADIENTS = "gradient:"  # how the names of gradients start
OUTPUTS = "output:"  # how the names of outputs start
INCOMING = "input:gradient of "  # how the names of the outputs' gradients start, where a caller gives them
RULES = "rule:"  # how the names of users' gradient rules start
STATISTICS = "statistic:"  # how the names of accumulators start


def input(name: str) -> str:
    return f"{INPUTS}{name}"


def parameter(name: str) -> str:
    """Trainable or not: running statistics and key/value caches are parameters too."""
    return f"{PARAMETERS}{name}"


def gradient(name: str) -> str:
    return f"{GRADIENTS}{name}"


def incoming(index: int) -> str:
    return f"{INCOMING}{index}"


def saved(number: int) -> str:
    """What a forward pass that runs on its own keeps for its backward pass."""
    return f"saved:{number}"


def rule(number: int) -> str:
    """No memory: a result that keeps a user's gradient rule in the program until autodiff."""
    return f"{RULES}{number}"


def statistic(metric: int, term: int) -> str:
    """An accumulator: each step adds to it, and the host reads and empties it."""
    return f"{STATISTICS}{metric}:{term}"


def output(index: int) -> str:
    return f"{OUTPUTS}{index}"
