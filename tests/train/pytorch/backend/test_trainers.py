"""Other libraries' training loops give the same losses and weights through the back end."""

import pytest

torch = pytest.importorskip("torch")

from gradkiln.train.pytorch.backend import backend


def alike_with_and_without(train):
    graphs, seen = [], []

    def counting(*args, **settings):
        graphs.append(backend(*args, **settings))
        return graphs[-1]

    for chosen in (None, counting):
        torch.compiler.reset()
        torch.manual_seed(0)
        seen.append(train(chosen))
    assert graphs
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-5)


def test_the_trainer_of_transformers(need, tmp_path):
    need("cpu")
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_hidden_layers": 1}

    def train(chosen):
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=13, use_cache=False, **sizes)
        )
        if chosen:
            model.compile(backend=chosen)
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(13, (16, 5))]
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=20,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=0.003,
            warmup_steps=3,
            weight_decay=0.1,
            logging_steps=1,
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        assert len(losses) == 20 and losses[-1] < losses[0]
        return losses, transformers.LlamaForCausalLM.from_pretrained(tmp_path / "checkpoint-20").state_dict()

    alike_with_and_without(train)


@pytest.mark.filterwarnings("ignore")
def test_lightning(need):
    need("cpu")
    lightning = pytest.importorskip("lightning")

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1))
            self.losses = []

        def training_step(self, batch):
            return torch.nn.functional.mse_loss(self.layers(batch), batch.prod(1, True))

        def on_train_batch_end(self, outputs, *_):
            self.losses.append(outputs["loss"])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    def train(chosen):
        model, loader = Regression(), torch.utils.data.DataLoader(torch.randn(40, 3), 4)
        off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = lightning.Trainer(accelerator="cpu", max_steps=20, gradient_clip_val=1, **off)
        trainer.fit(torch.compile(model, backend=chosen) if chosen else model, loader)
        assert len(model.losses) == 20
        return model.losses, model.state_dict()

    alike_with_and_without(train)
