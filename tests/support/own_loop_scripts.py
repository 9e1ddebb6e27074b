"""Plain PyTorch scripts. Each takes what makes its steps, and gives what it would save and one iteration."""

import io

import pytest
import torch

from support.own_loops import EagerStep, assert_alike, compiled_on, snapshot

nn, F = torch.nn, torch.nn.functional


def mlp():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def mse(model, x, y):
    return F.mse_loss(model(x), y)


def batch(rows=6):
    return torch.randn(rows, 5), torch.randn(rows, 3)


def tiny_bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 1, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(
        vocab_size=23, num_labels=3, initializer_range=0.3, **sizes, **no_dropout
    )
    model = transformers.BertForSequenceClassification(config).train()
    # Its gradient is zero but for rounding, which Adam would turn into steps.
    model.bert.encoder.layer[0].attention.self.key.bias.requires_grad_(False)
    return model


def classifier(make_step):
    transformers, model = pytest.importorskip("transformers"), tiny_bert()
    groups = [
        {"params": [x for x in model.parameters() if x.ndim > 1], "weight_decay": 0.1},
        {"params": [x for x in model.parameters() if x.ndim == 1], "weight_decay": 0.0, "lr": 2e-2},
    ]
    optimizer = torch.optim.AdamW(groups, 5e-3)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 4, 24)
    step = make_step(model, optimizer, clip=0.5)

    def iterate():
        mask = (torch.arange(7) < torch.randint(2, 8, (5, 1))).long()
        batch = {"input_ids": torch.randint(1, 23, (5, 7)) * mask, "attention_mask": mask}
        loss = step(**transformers.BatchEncoding(batch), labels=torch.randint(3, (5,)))
        scheduler.step()
        return loss

    return [model, optimizer, scheduler], iterate


def tiny_llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=23, initializer_range=0.2, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config).train()


def lora(make_step):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(tiny_llama(), config)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    step = make_step(model, optimizer)

    def iterate():
        ids = torch.randint(23, (3, 7))
        return step(input_ids=ids, labels=ids)

    return [model, optimizer], iterate


def convnet(make_step):
    layers = nn.Conv2d(2, 5, 3, bias=False), nn.BatchNorm2d(5), nn.SiLU(), nn.Flatten(), nn.Linear(45, 3)
    model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=1e-3, nesterov=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)

    def loss(model, images, labels):
        logits = model(images)
        return F.cross_entropy(logits, labels), (logits.argmax(1) == labels).sum()

    step = make_step(model, optimizer, loss)

    def iterate():
        result = step(torch.randn(6, 2, 5, 5), torch.randint(3, (6,)))
        scheduler.step()
        return result

    return [model, optimizer, scheduler], iterate


def gan(make_step):
    generator = nn.Sequential(nn.Linear(3, 7, bias=False), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 2))
    critic = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1))
    optimizers = [torch.optim.Adam(each.parameters(), 5e-3, (0.5, 0.99)) for each in (generator, critic)]

    def critic_loss(critic, real, noise):
        return F.softplus(-critic(real)).mean() + F.softplus(critic(generator(noise).detach())).mean()

    def generator_loss(generator, noise):
        return F.softplus(-critic(generator(noise))).mean()

    generator_step = make_step(generator, optimizers[0], generator_loss)
    critic_step = make_step(critic, optimizers[1], critic_loss)

    def iterate():
        return critic_step(torch.randn(9, 2) + 1, torch.randn(9, 3)), generator_step(torch.randn(9, 3))

    return [generator, critic, *optimizers], iterate


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.mean, self.value = nn.Linear(4, 7), nn.Linear(7, 2), nn.Linear(7, 1)
        self.log_std = nn.Parameter(torch.zeros(2))

    def forward(self, states):
        hidden = self.body(states).tanh()
        return torch.distributions.Normal(self.mean(hidden), self.log_std.exp()), self.value(hidden)[:, 0]


def ppo(make_step):
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), 1e-2, eps=1e-5)

    def loss(agent, rollout):
        policy, value = agent(rollout["states"])
        log_ratio = policy.log_prob(rollout["actions"]).sum(1) - rollout["log_prob"]
        gain, ratio = rollout["advantages"], log_ratio.exp()
        gain = (gain - gain.mean()) / (gain.std() + 1e-8)
        total = -torch.min(gain * ratio, gain * ratio.clamp(0.8, 1.2)).mean()
        total = total + 0.5 * F.mse_loss(value, rollout["returns"]) - 0.01 * policy.entropy().sum(1).mean()
        return total, {"kl": (ratio - 1 - log_ratio).mean()}

    step = make_step(agent, optimizer, loss, clip=0.5)

    def iterate():
        with torch.no_grad():
            policy, value = agent(states := torch.randn(11, 4))
            actions = policy.sample()
            returns, log_prob = -(actions - states[:, :2]).square().sum(1), policy.log_prob(actions).sum(1)
        rollout = {"states": states, "actions": actions, "returns": returns, "advantages": returns - value}
        return step(rollout | {"log_prob": log_prob + 0.2 * torch.randn(11)})

    return [agent, optimizer], iterate


SCRIPTS = {each.__name__: each for each in (classifier, lora, convnet, gan, ppo)}


def _iterations(iterate, numbers):
    return [(torch.manual_seed(1 + n), iterate())[1] for n in numbers]


def run(script, first, second, steps):
    """It stops after `steps`, and a new model and optimizer go on from the file."""
    torch.manual_seed(0)
    holders, iterate = script(first)
    results, file = _iterations(iterate, range(steps)), io.BytesIO()
    torch.save([each.state_dict() for each in holders], file)
    torch.manual_seed(0)
    holders, iterate = script(second)
    for each, state in zip(holders, torch.load(io.BytesIO(file.getvalue())), strict=True):
        each.load_state_dict(state)
    return results + _iterations(iterate, range(steps, 20)), snapshot(*holders)


def check_script(name, device, orders):
    wanted, ours = run(SCRIPTS[name], EagerStep, EagerStep, 20), compiled_on(device)
    for order in orders:
        first, second = (ours if each else EagerStep for each in order[:2])
        assert_alike(run(SCRIPTS[name], first, second, order[2]), wanted, 2e-4)
