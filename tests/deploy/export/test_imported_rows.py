import numpy as np
import pytest

import gradkiln as gk
from gradkiln.deploy.export.signature import Signature

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from support.importers import Lambda

SIZES = {"vocab_size": 30, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def batch(rows):
    generator = torch.Generator().manual_seed(rows)
    mask = (torch.arange(5) < torch.randint(1, 6, (rows, 1), generator=generator)).long()
    return {"input_ids": torch.randint(2, 30, (rows, 5), generator=generator), "attention_mask": mask}


def test_an_exported_bert_with_a_mask_serves_any_batch(tmp_path):
    torch.manual_seed(0)
    config = transformers.BertConfig(intermediate_size=12, initializer_range=0.5, **SIZES)
    model = transformers.BertForSequenceClassification(config).eval()
    with gk.build_inference_session(gk.from_torch(model, batch(3)), device="cpu") as session:
        gk.export(session, tmp_path / "bert.gkm", sizes={"batch": 4})
    with gk.load(tmp_path / "bert.gkm") as module:
        for rows in (1, 7):
            (found,) = module.run({name: x.numpy() for name, x in batch(rows).items()})
            np.testing.assert_allclose(found, model(**batch(rows)).logits.detach(), atol=1e-5)


def test_a_decoder_that_picks_each_rows_last_token_has_a_batch():
    config = transformers.GPT2Config(pad_token_id=0, bos_token_id=0, eos_token_id=0, **SIZES)
    axes = {name: {0: "batch", 1: "seq"} for name in batch(3)}
    g = gk.from_torch(transformers.GPT2ForSequenceClassification(config), batch(3), named_sizes=axes)
    signature = Signature(g, None)
    assert signature.batch == "batch", signature.interactions


def checking(holds):
    return Lambda(lambda m, x: torch._assert(holds(x), "no good") or x * 2)


@pytest.mark.parametrize(
    ("holds", "is_by_row"),
    [
        (lambda x: ~(x < 0).any() & x.isfinite().all(), True),
        (lambda x: (x.min() >= 0) & (x.max() < 9) & ((x < 0).sum() == 0), True),
        (
            lambda x: (
                (x.sum(1) > 0).all()
                & torch.distributions.Normal(x, x, validate_args=True).log_prob(x).isfinite().all()
            ),
            True,
        ),
        (lambda x: (x > 0).any(), False),
        (lambda x: (x > 0).all() | (x < 0).all(), False),
        (lambda x: (x < 0).sum() < 2, False),
        (lambda x: (x >= x.mean()).all(), False),
        (lambda x: x.max() > 0, False),
        (lambda x: (x > 0).any(0).all(), False),
    ],
)
def test_a_check_of_each_row_keeps_the_rows_apart(holds, is_by_row):
    signature = Signature(gk.from_torch(checking(holds), torch.ones(4, 3)), None)
    assert (signature.batch == "batch") == is_by_row, signature.interactions


def test_an_exported_check_is_made_at_any_batch(tmp_path):
    g = gk.from_torch(checking(lambda x: (x > 0).all()), torch.ones(4, 3))
    with gk.build_inference_session(g, device="cpu") as session:
        gk.export(session, tmp_path / "checked.gkm", sizes={"batch": 4})
    with gk.load(tmp_path / "checked.gkm") as module:
        x = np.ones((7, 3), "float32")
        np.testing.assert_array_equal(module.run({"inputs.0": x})[0], x * 2)
        x[1, 1] = -1
        with pytest.raises(gk.InputError, match="no good"):
            module.run({"inputs.0": x})
