"""`gk.compile` and the back end in PyTorch's own memory on a card, beside the eager script there."""

import copy
import io

import pytest

torch = pytest.importorskip("torch")

import gradkiln as gk
from gradkiln.train.pytorch.versioned_tensor import Versioned

from support.compiled_cases import check
from support.own_loop_scripts import batch, mlp, mse, tiny_bert, tiny_llama
from support.own_loops import assert_same_script, snapshot

nn = torch.nn


def busy(card):
    """Keeps the current stream behind the host, so that work in the wrong order shows."""
    x = torch.ones(2048, 2048, device=card)
    for _ in range(8):
        x = x @ x / 2048
    return x[0, 0]


def test_a_count_notes_writes_through_data_and_is_saved_plain():
    counts = torch.ones(3)
    count = counts[1].as_subclass(Versioned)
    count.data.zero_()
    assert (counts.tolist(), counts._version) == ([1, 0, 1], 1)
    file = io.BytesIO()
    torch.save(count, file)
    copies = torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(count), count + 0
    assert [(type(x), x.item()) for x in copies] == [(torch.Tensor, 0)] * 3
    count.data = torch.tensor(5.0)
    assert (count.item(), counts[1].item()) == (5, 0)


def test_a_fused_optimizer_stays_pytorchs(card):
    def script(make_step):
        model = mlp().to(card)
        optimizer = torch.optim.AdamW(model.parameters(), 0.05, fused=True)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20)
        step = make_step(model, optimizer, mse)
        for n in range(12):
            x, y = (each.to(card) for each in batch())
            yield step(x, y)
            scheduler.step()
            if n == 2:
                optimizer.state[model[0].bias]["step"].data.zero_()
            if n == 5:
                optimizer.zero_grad()
                mse(model, x, y).backward()
                optimizer.step()
            if n == 8:
                optimizer.load_state_dict(*snapshot(optimizer))
        yield snapshot(model, optimizer)

    assert_same_script(script, "cuda")


@pytest.mark.parametrize("on_a_side_stream", [False, True])
def test_steps_keep_their_place_in_pytorchs_stream(on_a_side_stream, card):
    def script(make_step):
        seen = []
        with torch.cuda.stream(torch.cuda.Stream() if on_a_side_stream else None):
            model = mlp().to(card)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            step = make_step(model, optimizer, mse)
            for n, (x, y) in enumerate([[each.to(card) for each in batch()] for _ in range(8)]):
                model[0].weight.data.mul_(busy(card) * 0.9)
                optimizer.param_groups[0]["lr"] = 0.1 / (1 + n)
                seen += step(x * busy(card), y), model[2].weight.detach().clone()
        torch.cuda.synchronize()
        return seen

    assert_same_script(script, "cuda")


def test_a_batch_may_have_any_layout_and_be_filled_again_at_once(card):
    def loss(model, x, pinned, ids, keep, scale):
        return (model(x + pinned.to(card)).gather(1, ids) * keep * scale.float()).square().mean()

    def script(make_step):
        model, pinned = mlp().to(card), torch.empty(6, 5).pin_memory()
        step = make_step(model, torch.optim.SGD(model.parameters(), 0.1), loss)
        for _ in range(5):
            others = torch.randint(3, (6, 2)), torch.rand(6, 2) < 0.7, torch.rand(6, 2).half()
            x, others = torch.randn(5, 6).to(card).T, [each.to(card) for each in others]
            busy(card)
            yield step(x, pinned.normal_(), *others)
            pinned.zero_()

    assert_same_script(script, "cuda")


def texts(card, length):
    mask = (torch.arange(length) < torch.randint(2, length + 1, (3, 1))).long()
    return {"input_ids": (torch.randint(1, 23, mask.shape) * mask).to(card), "attention_mask": mask.to(card)}


def test_ragged_batches_with_evaluations_between(card):
    def script(make_step):
        model, labels = tiny_bert().to(card), torch.tensor([0, 2, 1], device=card)
        step = make_step(model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), clip=1.0)
        for length in (7, 12, 9, 15, 10, 7, 13):
            yield step(**texts(card, length), labels=labels)
            yield model(**texts(card, 5)).logits.detach()
        yield snapshot(model)

    assert_same_script(script, "cuda", 2e-4)


@pytest.mark.parametrize("make", [tiny_bert, tiny_llama])
def test_a_call_makes_pytorch_wait_for_nothing(make, card):
    model, given = make().to(card), texts(card, 7)
    given["labels"] = given["input_ids"] if make is tiny_llama else torch.tensor([0, 2, 1], device=card)
    step = gk.compile(model, torch.optim.AdamW(model.parameters(), fused=True))
    first = step(**given)
    torch.cuda.set_sync_debug_mode("error")
    try:
        last = [step(**given) for _ in range(10)][-1]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert last < first


def test_an_id_out_of_range_changes_nothing_and_comes_to_light(card):
    model = nn.Embedding(4, 5).to(card)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    step = gk.compile(model, optimizer, lambda model, ids: model(ids).sum())
    step(torch.tensor([1, 2], device=card))
    before = model.weight.detach().clone()
    with pytest.raises(gk.InputError, match="out of range"):
        assert step(torch.tensor([1, 9], device=card)).isnan()
        step.sync()
    assert torch.equal(model.weight, before) and optimizer.state[model.weight]["step"] == 1


def test_the_back_end_trains_a_language_model_on_a_side_stream(card):
    def script(compile):
        with torch.cuda.stream(torch.cuda.Stream()):
            model = tiny_llama().to(card)
            optimizer, run, losses = torch.optim.SGD(model.parameters(), 0.1), compile(model), []
            for length in (7, 7, 12, 9, 15, 10):
                ids = texts(card, length)["input_ids"] * busy(card).long()
                losses.append(run(input_ids=ids, labels=ids, use_cache=False).loss)
                losses[-1].backward()
                optimizer.step()
                optimizer.zero_grad()
        torch.cuda.synchronize()
        return losses, dict(model.state_dict())

    check(script, 2e-4)
