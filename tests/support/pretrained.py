"""Tiny random language models, saved as transformers saves them."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import gradkiln as gk
from gradkiln.frontend.analysis import parameter_info

VOCABULARY = 53
LLAMA = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
GPT2 = {
    "model_type": "gpt2",
    "vocab_size": VOCABULARY,
    "n_embd": 18,
    "n_head": 3,
    "n_layer": 2,
    "n_positions": 48,
}

# Those that are imported, with what they need beside the sizes of LLAMA.
OTHERS = {
    "gemma3_text": {
        "head_dim": 8,
        "sliding_window": 3,
        "layer_types": ["sliding_attention"],
        "num_hidden_layers": 1,
    },
    "gemma2": {"head_dim": 8, "sliding_window": 3, "num_hidden_layers": 1, "attn_logit_softcapping": 0.5},
    "mixtral": {"num_hidden_layers": 1, "num_local_experts": 3, "intermediate_size": 8},
    "opt": {"ffn_dim": 20, "word_embed_proj_dim": 24, "dropout": 0.3, "num_hidden_layers": 1},
    "qwen2": {"num_hidden_layers": 1, "max_position_embeddings": 64}
    | {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}},
}


def _gpt2_shapes(config):
    width = config["n_embd"]
    hidden = config.get("n_inner", 4 * width)
    yield "transformer.wte.weight", (VOCABULARY, width)
    yield "transformer.wpe.weight", (config["n_positions"], width)
    layers = {"ln_1": (width,), "attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width)}
    layers |= {"ln_2": (width,), "mlp.c_fc": (width, hidden), "mlp.c_proj": (hidden, width)}
    named = {f"h.{n}.{name}": shape for n in range(config["n_layer"]) for name, shape in layers.items()}
    for name, shape in (named | {"ln_f": (width,)}).items():
        yield f"transformer.{name}.weight", shape
        yield f"transformer.{name}.bias", shape[-1:]


def _llama_shapes(config):
    width, hidden, kind = config["hidden_size"], config["intermediate_size"], config["model_type"]
    dim = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = dim * config["num_attention_heads"], dim * config["num_key_value_heads"]
    reading = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
    }
    attention = reading | {"self_attn.o_proj": (width, queries)}
    mlp = {"mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width), "mlp.down_proj": (width, hidden)}
    norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,))
    norms |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm") if kind == "qwen3" else (), (dim,))
    biased = reading if kind == "qwen2" else attention if config.get("attention_bias") else {}
    biased = biased | (mlp if config.get("mlp_bias") else {})
    yield "model.embed_tokens.weight", (VOCABULARY, width)
    yield "model.norm.weight", (width,)
    for n in range(config["num_hidden_layers"]):
        yield from ((f"model.layers.{n}.{x}.weight", shape) for x, shape in (attention | mlp | norms).items())
        yield from ((f"model.layers.{n}.{x}.bias", shape[:1]) for x, shape in biased.items())


def random_weights(config):
    shapes = dict((_gpt2_shapes if config["model_type"] == "gpt2" else _llama_shapes)(config))
    if not config.get("tie_word_embeddings", True):
        shapes["lm_head.weight"] = next(iter(shapes.values()))
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(len(shape) == 1 and name.endswith("weight"), 0.3, shape).astype("float32")
        for name, shape in shapes.items()
    }


def saved(folder, config, weights=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(
        random_weights(config) if weights is None else weights, folder / "model.safetensors", {"format": "pt"}
    )
    return folder


def saved_by_transformers(folder, model_type, **options):
    """Gives the model, in eval()."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    usual = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.3}
    options = LLAMA | usual | OTHERS.get(model_type, {}) | {"model_type": model_type} | options
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**options))
    model.save_pretrained(folder)
    return model.eval()


CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def word_tokenizer(chat_template=CHAT_TEMPLATE):
    """Its words are the roles, and then w4, w5 and so on."""
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    words = ["</s>", "user", "assistant", "system", *(f"w{n}" for n in range(4, VOCABULARY))]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="</s>", chat_template=chat_template
    )


def moved_at_random(g):
    """Changes what the graph's trainable parameters start as, as training would. Gives a Session of it."""
    rng = np.random.default_rng(0)
    for name in parameter_info.trainable(g):
        start = parameter_info.initial_value(g, name, 0)
        parameter_info.start_from(g, name, start + rng.normal(0, 0.2, start.shape))
    return gk.build_inference_session(g, device="cpu")
