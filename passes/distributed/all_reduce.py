"""Makes the gradients, the loss and the running statistics those of all the ranks' batches together."""

from ...ir.copier import Copier
from ...ir.counts import samples_in_batch
from ...ir.program import IRModule, Value, read
from ...ir.state import slots
from ...ir.state.ranks import BATCH_WEIGHT, LABELLED, PRESENT, SLOTS
from ..context import PassContext
from ..training.batch_weight import weighted
from .buckets import GRADIENTS, Buckets, last_first, shard_places
from .sharding import padded


def all_reduce(ir_module: IRModule, context: PassContext) -> IRModule:
    """Each rank's part is weighted as one of several accumulated batches is."""
    sharing, b = context.sharing, Copier(read(ir_module))
    assert sharing and context.loss
    results = b.run()
    buckets = Buckets(GRADIENTS)

    def total(x: Value) -> Value:
        return b.emit("all_reduce", x, **buckets.place(x.type.nbytes))

    loss = results[context.loss]
    b.origin, present = loss.origin, b.slot(PRESENT, SLOTS[PRESENT])
    samples = present * samples_in_batch(b, context.samples)
    weight, share = present, None
    if own := results.pop(BATCH_WEIGHT, None):
        weight = weighted(own, present)
        whole = total(weight)
        share = 1 / b.emit("where", b.emit("equal", whole, 0.0), 1.0, whole)
        if context.weighs_batches:
            results[BATCH_WEIGHT] = whole
    summed = total(weighted(loss, weight))
    results[context.loss] = summed / whole if share else summed

    if LABELLED in results:
        results[LABELLED] = total(weighted(results[LABELLED], present))

    written = [slot for slot in map(slots.parameter, sharing.statistics) if slot in results]
    every_sample = total(samples) if written else samples
    for slot in written:
        b.origin = results[slot].origin
        results[slot] = total(weighted(results[slot], samples)) / every_sample
    for slot in [slot for slot in results if slot.startswith(slots.STATISTICS)]:
        absent = b.emit("equal", present, 0.0)
        results[slot] = b.emit("where", absent, b.slot(slot, results[slot].type), results[slot])

    places = shard_places(sharing) if sharing.sharded else {}
    for name, _ in last_first(sharing):
        slot = slots.gradient(name)
        b.origin = results[slot].origin
        part = weighted(results[slot], weight)
        if places:
            part = padded(b, part, sharing.ranks)
            summed = b.emit("reduce_scatter", part, ranks=sharing.ranks, **places[name][0])
        else:
            summed = total(part)
        results[slot] = summed * share if share else summed
    return b.finish(results)
