"""Each rank trains on its part of every batch, and compares with eager PyTorch on the whole batch."""

import copy
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import gradkiln as gk
from gradkiln.train.distributed import job

from support.own_loops import EagerStep, assert_alike, snapshot

DEVICE = sys.argv[1]


def network(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3))


def loss_of(model, x, labels):
    return torch.nn.functional.cross_entropy(model(x), labels)


def batches(cuts):
    """The whole, and this rank's part. Some labels are ignored, so the parts count differently."""
    generator = torch.Generator().manual_seed(1)
    for cut in cuts:
        x, labels = torch.randn(12, 5, generator=generator), torch.randint(3, [12], generator=generator)
        labels[1::5] = -100
        own = slice(cut, None) if dist.get_rank() else slice(cut)
        yield (x, labels), (x[own], labels[own])


def pair(make_optimizer, wrap=lambda model: model, **keywords):
    """The ranks start from weights of their own, of which rank 0's count."""
    whole, part = network(0), network(dist.get_rank())
    optimizers = [make_optimizer(each.parameters()) for each in (whole, part)]
    step = gk.compile(wrap(part), optimizers[1], loss_of, device=DEVICE, **keywords)
    return EagerStep(whole, optimizers[0], loss_of, **keywords), step, (whole, part), optimizers


def uneven_batches():
    eager, step, models, optimizers = pair(lambda weights: torch.optim.AdamW(weights, 0.05), clip=0.3)
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 2, 0.5) for each in optimizers]
    for n, (whole, part) in enumerate(batches([6, 6, 6, 4, 4, 6, 5, 7])):
        assert_alike(step(*part), eager(*whole))
        for scheduler in schedulers:
            scheduler.step()
        if n == 1 and dist.get_rank() == 0:
            assert_alike(step.evaluate(*whole), eager.evaluate(*whole))
        if n == 3:
            for model in models[: 2 - dist.get_rank()]:
                torch.nn.init.ones_(model[0].bias)
    assert_alike(snapshot(models[1], optimizers[1]), snapshot(models[0], optimizers[0]))


def sequences_whose_first_axis_is_time():
    def last_state_loss(model, x, labels):
        return torch.nn.functional.cross_entropy(model(x)[1][0], labels)

    torch.manual_seed(0)
    whole, x, labels = torch.nn.RNN(2, 3), torch.randn(3, 4, 2), torch.tensor([0, 2, 1, 1])
    part, own = copy.deepcopy(whole), slice(dist.get_rank(), None, 2)
    eager = EagerStep(whole, torch.optim.SGD(whole.parameters(), 0.5), last_state_loss)
    step = gk.compile(part, torch.optim.SGD(part.parameters(), 0.5), last_state_loss, device=DEVICE)
    for length in 3, 2:
        assert_alike(step(x[:length, own], labels[own]), eager(x[:length], labels))


def another_optimizer():
    wrap = torch.nn.parallel.DistributedDataParallel
    eager, step, models, optimizers = pair(lambda x: torch.optim.Adamax(x, 0.05), wrap, accumulate=2)
    for whole, part in batches([5] * 4):
        assert_alike(step(*part), eager(*whole))
    assert_alike(snapshot(models[1], optimizers[1]), snapshot(models[0], optimizers[0]))
    return step, part


def the_programs_own_choices():
    ranks = job.for_pytorch()
    assert ranks._group._get_backend(torch.device("cpu")).options._timeout == timedelta(hours=3)
    with torch.device("meta"):
        assert list(ranks.collect("under another default device", dist.get_rank())) == [0, 1]
    alone = [dist.new_group([n]) for n in range(2)][dist.get_rank()]
    model = torch.nn.parallel.DistributedDataParallel(network(0), process_group=alone)
    for given in model, torch.compile(model):
        with pytest.raises(gk.InputError, match="group of 1 of the 2 ranks"):
            gk.compile(given, torch.optim.SGD(model.parameters()), loss_of, device=DEVICE)


with pytest.raises(gk.InputError, match="init_process_group"):
    model = network(0)
    gk.compile(model, torch.optim.SGD(model.parameters()), loss_of, device=DEVICE)
dist.init_process_group("gloo", timeout=timedelta(hours=3))
the_programs_own_choices()
uneven_batches()
sequences_whose_first_axis_is_time()
step, batch = another_optimizer()
if dist.get_rank() == 0:
    with pytest.raises(gk.TrainingError, match="lost the others"):
        step(*batch)
print(f"rank {dist.get_rank()} agrees")
