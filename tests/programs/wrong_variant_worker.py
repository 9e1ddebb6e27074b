"""A tuning worker whose variant "no join" finds the right loss, but moves the weights the wrong way."""

from gradkiln.ir.copier import Copier
from gradkiln.ir.program import read
from gradkiln.ir.state import update_rule
from gradkiln.passes import pipeline
from gradkiln.tools.tune import worker


def uphill(module, context):
    b = Copier(read(module))
    settings = b.program.slots[update_rule.SETTINGS]
    return b.finish(b.run(lambda value: -b.again(value) if value is settings else None))


if __name__ == "__main__":
    *first, fuse, last = pipeline.PASSES
    planted = pipeline.Pass("uphill", uphill, first[-1].stage, serves=lambda c: "join" in c.disabled)
    pipeline.PASSES = *first, planted, fuse, last
    worker.main()
