"""PyTorch's sorts, scans, gathers and scatters through the ATen reader, at their awkward points."""

import math

import pytest

torch = pytest.importorskip("torch")

from support.aten import assert_reads_alike

F = torch.nn.functional
X = torch.randn(4, 5, generator=torch.Generator().manual_seed(0))
WILD = torch.tensor([[2, math.nan, -math.inf, 0.0, -0.0, math.inf, math.nan], [3, 0, 2, 5, 1, 7, 4]])
IDS = torch.tensor([[3, 0, 3], [1, 1, 2]])
BAGS = torch.tensor([0, 0, 2, 5])


def bags(mode, **options):
    return lambda x, i, offsets: F.embedding_bag(i.flatten(), x, offsets, mode=mode, **options), X, IDS, BAGS


CASES = {
    "sorts of NaN": (lambda x: (x.sort(stable=True), x.sort(stable=True, descending=True)), WILD),
    "medians of NaN": (lambda x: (x.median(1), x.nanmedian(1), x.nanmedian(), x[1].median()), WILD),
    "records of NaN": (lambda x: (x.cummax(1), x.cummin(1)), WILD),
    "selections": (lambda x: (x.topk(2, 0), x.kthvalue(2, keepdim=True), x.argsort(), x.msort()), X),
    "no axes": (
        lambda x: (x.sort(), x.topk(1), x.mode(), x.median(0), x.cummax(0), x.cumsum(0), x.cumprod(-1)),
        X[0, 0],
    ),
    "no axes, indexed": (
        lambda x, i: (x.gather(0, i), x.index_select(0, i), x.scatter(0, i, x * 2), x.index_add(0, i, x)),
        X[0, 0],
        IDS[0, 1],
    ),
    "searches": (
        lambda x, i: (
            torch.searchsorted(x[0], x, side="right", sorter=x[0].argsort()),
            torch.bucketize(i, x[1].sort()[0]),
            # PyTorch 2.10 cannot trace it for a number.
            torch.bucketize(1.5 if torch.__version__ >= "2.11" else x.new_full((), 1.5), i[1]),
        ),
        X,
        IDS,
    ),
    "scatters": (
        lambda x, i: (
            x.scatter(1, i, 2.5),
            x.scatter_add(0, i, x[:2, :3]),
            x.scatter_reduce(1, i, x[2:, :3], "prod", include_self=False),
            i.scatter(1, i % 3, 2, reduce="multiply"),
            F.one_hot(i, 4),
        ),
        X,
        IDS,
    ),
    "slices": (
        lambda x, i: (
            x.index_add(1, i[0], x[:, :3], alpha=2),
            x.index_copy(0, i[0, :2], x[2:]),
            x.index_reduce(0, i[1], x[1:], "mean", include_self=False),
            x.index_fill(1, i[0], 3.0),
            x.put(i - 2, x[:2, :3], accumulate=True),
            x.masked_scatter(x[0] > 0, x * 2),
            x.take_along_dim(i[:1], 1),
        ),
        X,
        IDS,
    ),
    "no indices": (lambda x, i: (x.scatter(0, i, x[:0, :3]), x.index_add(0, i.flatten(), x[:0])), X, IDS[:0]),
    "bags of means": bags("mean", padding_idx=1),
    "bags of maxima": bags("max"),
    "bags with an end": (
        lambda x, i, ends: F.embedding_bag(
            i.flatten(), x, ends, mode="sum", per_sample_weights=x.flatten()[:6], include_last_offset=True
        ),
        X,
        IDS,
        torch.tensor([0, 2, 6]),
    ),
    "bags in rows": (lambda x, i: F.embedding_bag(i, x), X, IDS),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", CASES)
def test_it_reads_as_pytorch_computes(name):
    assert_reads_alike(*CASES[name])
