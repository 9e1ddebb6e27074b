import numpy as np
import pytest

import gradkiln as gk

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_mamba_takes_the_weights_of_transformers_and_agrees_with_it(backend, need, tmp_path):
    device = need(backend)
    torch.manual_seed(0)
    sizes = {"vocab_size": 23, "hidden_size": 10, "state_size": 3, "num_hidden_layers": 2}
    theirs = transformers.MambaForCausalLM(transformers.MambaConfig(**sizes, time_step_max=2.0))
    for weight in theirs.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    theirs.save_pretrained(tmp_path)
    g = gk.Graph()
    ids, labels = (g.input(name, [3, "seq"], "int32") for name in ("ids", "labels"))
    logits = gk.models.Mamba(g, gk.models.MambaConfig(vocabulary=23, layers=2, width=10, state=3))(ids)
    g.set_outputs([g.cross_entropy_loss(logits, labels), logits])
    session = gk.build_session(g, device=device)
    session.load_checkpoint(tmp_path / "model.safetensors")

    for length in 21, 1:
        ids, labels = torch.randint(23, (2, 3, length))
        theirs.zero_grad()
        logits = theirs(ids, use_cache=False).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).backward()
        session.backward({"ids": ids.numpy(), "labels": labels.numpy()})
        np.testing.assert_allclose(session.read_output(1), logits.detach(), rtol=1e-4, atol=1e-5)
        for name, weight in theirs.named_parameters():
            expected = weight.grad.T if name.endswith("proj.weight") else weight.grad
            np.testing.assert_allclose(session.read_param_grad(name), expected, rtol=1e-3, atol=2e-6)
