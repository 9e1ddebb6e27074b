"""A tuning worker whose variant "no join" finds the right loss, but moves the weights the wrong way."""

from gradkiln.ir.program import Builder, read
from gradkiln.ir.state import update_rule
from gradkiln.passes import pipeline
from gradkiln.tools.tune import worker


def uphill(module, context):
    program, b, copies = read(module), Builder(), {}
    for value in program.values:
        copy = b.copy(value, copies)
        copies[value] = -copy if value is program.slots[update_rule.SETTINGS] else copy
    return b.finish({slot: copies[value] for slot, value in program.results.items()})


if __name__ == "__main__":
    *first, last = pipeline.PASSES
    planted = pipeline.Pass("uphill", uphill, first[-1].stage, serves=lambda c: "join" in c.disabled)
    pipeline.PASSES = *first, planted, last
    worker.main()
