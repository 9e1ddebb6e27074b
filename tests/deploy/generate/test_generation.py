import logging

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.backends.cuda.runtime.discovery import spec_for
from gradkiln.deploy.generate.base import last_text
from gradkiln.deploy.generate.generator import parts_of
from gradkiln.deploy.generate.stages import one_chain
from gradkiln.deploy.module.contents import slots_used
from gradkiln.deploy.module.generation import PROMPT as READ
from gradkiln.deploy.module.generation import TOKEN, Stage
from gradkiln.frontend.generation import caches, sampling
from gradkiln.ir.state import slots
from gradkiln.ir.state.precision import half_copy
from gradkiln.passes.pipeline import run_passes
from gradkiln.passes.plan.planning import draft_plan
from gradkiln.train.build.compiler import RUN, Compiler, Entry
from gradkiln.train.session import engine_of

from support.generation import assert_greedy, tiny, uncached
from support.operators import assert_close, evaluate
from support.pretrained import GPT2, LLAMA, VOCABULARY, saved

MISTRAL = LLAMA | {"model_type": "mistral", "sliding_window": 9, "tie_word_embeddings": False}
PROMPT = np.random.default_rng(2).integers(VOCABULARY, size=41).tolist()


def for_an_h200(generator, stage):
    """The Compiler of a stage, with its entry point and schema."""
    session, stages, *_ = parts_of(generator)
    engine, graph = engine_of(session), stages.graph(stage)
    compiler = Compiler(graph, one_chain(spec_for("sm_90")), None, engine.compiler.precision)
    return compiler, Entry(RUN, tuple(range(len(graph.outputs)))), engine.state.schema


def drafted(generator, stage):
    compiler, entry, schema = for_an_h200(generator, stage)
    context = compiler.context()
    return draft_plan(run_passes(compiler.lower(entry, schema), context), context)[0]


def test_cached_decoding_equals_uncached_with_few_plans(device, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(caches, "PAGE", 24)
    g = gk.load_pretrained(saved(tmp_path, MISTRAL))
    caplog.set_level(logging.INFO, "gradkiln")
    with gk.Generator(g, capacity=47, device=device) as generator:
        # The first reads a chunk that runs past the capacity, and the later ones find its rows in the cache.
        for length, count in ((41, 6), (1, 46), (35, 3), (9, 12), (3, 1)):
            text = generator.generate(PROMPT[:length], count)
            assert_greedy(g, PROMPT[:length], text, count)
            last = last_text(generator).scores()[0]
            np.testing.assert_allclose(last, uncached(g, PROMPT[:length], text)[-1], atol=2e-5)
    # A prompt's and a token's for each of two lengths, and the choice.
    assert caplog.text.count("compiled run") == 5
    with pytest.raises(gk.InputError, match="closed"):
        generator.generate([1], 1)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-5), ("bf16", 2e-2)])
def test_one_row_reads_weights_of_either_layout_in_its_precision(precision, tolerance, any_device, tmp_path):
    g = gk.load_pretrained(saved(tmp_path, GPT2 | {"n_layer": 1}))
    generator = gk.Generator(g, capacity=7, device=any_device, precision=precision)
    expected = uncached(g, PROMPT[:4], generator.generate(PROMPT[:4], 3))[-1]
    assert_close(last_text(generator).scores()[0], expected, tolerance, "logits")
    read = slots_used(drafted(generator, Stage(TOKEN, 7)))
    matrix = "transformer.h.0.mlp.c_proj.weight"
    assert (half_copy(matrix) in read, slots.parameter(matrix) in read) == (
        precision == "bf16",
        precision == "fp32",
    )


def test_a_sessions_bounds_do_not_limit_the_text(any_device):
    g = tiny(lambda g, x: x)
    with gk.build_inference_session(g, device=any_device, bounds={"seq": 4}) as session:
        session.run({"input_ids": [[1, 2, 3]]})
        with gk.Generator(session, capacity=9) as generator:
            assert_greedy(g, [5, 0, 1, 2, 3], generator.generate([5, 0, 1, 2, 3], 4), 4)
    with pytest.raises(gk.InputError, match="takes no bounds=: its sizes are fixed by capacity="):
        gk.Generator(g, bounds="auto")


def test_prompts_of_different_lengths_run_together_and_stop_apart(any_device, tmp_path):
    g = gk.load_pretrained(saved(tmp_path, GPT2 | {"tie_word_embeddings": False}))
    generator, prompts = gk.Generator(g, batch=3, device=any_device), [PROMPT[:8], PROMPT[5:25]]
    texts = generator.generate(prompts, 20)
    for prompt, text in zip(prompts, texts, strict=True):
        assert_greedy(g, prompt, text, 20)
    stops = [texts[0][11], texts[1][2]]
    ends = [min(text.index(stop) for stop in stops if stop in text) for text in texts]
    assert generator.generate(prompts, 20, stop=stops) == [
        text[:n] for text, n in zip(texts, ends, strict=True)
    ]
    with pytest.raises(gk.InputError, match="the model has 48 positions"):
        gk.Generator(g, capacity=49)


def test_the_text_follows_a_session_that_trains_adapters(any_device, tmp_path):
    g = gk.load_pretrained(saved(tmp_path, LLAMA | {"num_hidden_layers": 1}))
    gk.nn.lora(g, ["v_proj", "down_proj"], 8, 8)
    logits, lesson = g.outputs["logits"], [7, 3, 9, 1, 30, 4]
    g.set_outputs([g.cross_entropy_loss(logits, g.input("labels", ["batch", "seq"], "int32")), logits])
    session = gk.build_session(g, device=any_device, precision="bf16", optimizer=gk.Optimizer.adam(0.02))
    generator = gk.Generator(session, capacity=8)
    assert generator.generate(lesson[:1], 5) != lesson[1:]
    for _ in range(60):
        session.step({"input_ids": [lesson[:-1]], "labels": [lesson[1:]]})
    assert generator.generate(lesson[:1], 5) == lesson[1:]


def test_a_model_that_counts_its_positions_as_an_imported_one_does(any_device):
    def logits(g, x):
        positions = gk.nn.Embedding(g, "positions", 16, 6)(g._iota(x.shape[1]))
        return gk.nn.TransformerBlock(g, "block", 6, 1, causal=True)(x + 3 * positions)

    g, prompt = tiny(logits, [1, "seq"]), [2, 0, 5, 1, 1, 3]
    assert_greedy(g, prompt, gk.Generator(g, device=any_device).generate(prompt, 10), 10)
    with pytest.raises(gk.InputError, match="the model has 16 positions"):
        gk.Generator(g, capacity=17)


def test_capped_scores_are_capped_in_the_cache_too(any_device):
    def logits(g, x):
        heads = 5 * x[:, None]
        return g.attention(heads, heads, heads, causal=True, softcap=0.5)[:, 0]

    g = tiny(logits)
    generator = gk.Generator(g, capacity=7, device=any_device)
    expected = uncached(g, [1, 4, 2], generator.generate([1, 4, 2], 3))[-1]
    assert_close(last_text(generator).scores()[0], expected, 2e-5, "logits")


def test_a_chosen_token_that_the_table_lacks_is_reported(any_device):
    g = tiny(lambda g, x: g.pad(x, [(0, 0), (0, 0), (0, 1)], 100))
    with pytest.raises(gk.InputError, match="a computed id is out of range"):
        gk.Generator(g, capacity=4, device=any_device).generate([1], 2)


def test_only_a_prompts_own_tokens_are_read_and_each_is_checked(any_device):
    g = gk.Graph()
    x = gk.nn.Embedding(g, "table", 6, 6)(g.input("input_ids", ["batch", "seq"], "int32") - 1)[:, None]
    g.set_outputs([g.pad(g.attention(x, x, x, causal=True)[:, 0], [(0, 0), (0, 0), (1, 0)], -100)])
    generator = gk.Generator(g, capacity=9, batch=2, device=any_device)
    # Token 0 has no row in the table.
    with pytest.raises(gk.InputError, match="a computed id is out of range"):
        generator.generate([[0] + [1] * 6] * 2, 1)
    prompt = [3, 1, 4, 1, 5, 6, 2]
    (logits,) = evaluate(g, g.outputs, {"input_ids": [prompt]})
    assert generator.generate(prompt, 1) == [logits[0, -1].argmax()]


def test_samples_follow_the_filtered_odds(device):
    odds, rows, count = np.array([0.05, 0.4, 0.1, 0.25, 0.0, 0.2]), 40, 100
    with np.errstate(divide="ignore"):
        g = tiny(lambda g, x: x * 0 + 2 * np.log(odds))
    generator = gk.Generator(g, capacity=count + 1, batch=rows, device=device)

    def drawn(**settings):
        return np.array(generator.generate([[0]] * rows, count, temperature=2, **settings))

    # The best four hold 0.95, so the best two of them pass 0.67, which they would not of all six.
    for top_k, top_p, kept in ((6, 1, range(6)), (3, 1, [1, 3, 5]), (6, 0.67, [1, 3, 5]), (4, 0.67, [1, 3])):
        expected = np.where(np.isin(np.arange(6), kept), odds, 0)
        shares = np.bincount(drawn(top_k=top_k, top_p=top_p).ravel(), minlength=6) / (rows * count)
        np.testing.assert_allclose(shares, expected / expected.sum(), atol=0.025)
        np.testing.assert_array_equal(shares == 0, expected == 0)
    first, again, other, fresh, next = (drawn(top_k=5, top_p=1, seed=seed) for seed in (1, 1, 2, None, None))
    assert (first == again).all() and (first != other).any() and (fresh != next).any()
    assert (first[0] != first[1]).any()


def test_the_cut_off_keeps_what_a_sort_would():
    scores = np.random.default_rng(0).normal(0, 3, (4, 5003)).astype("float32")
    scores -= scores.max(-1, keepdims=True)
    g, ranks = gk.Graph(), (-scores).argsort().argsort()
    found = [
        sampling._cut_off(g, g.constant(scores), g.constant(scores * 0 + 1), g.scalar(k))
        for k in (1, 50, 4000)
    ]
    for k, cut in zip((1, 50, 4000), evaluate(g, found), strict=True):
        np.testing.assert_array_equal(scores >= cut, ranks < k)


def test_logits_that_are_not_finite_are_reported_and_leave_no_trace(any_device):
    g = tiny(lambda g, x: gk.nn.Attention(g, "mix", 6, 1, causal=True)(x))
    session = gk.build_inference_session(g, device=any_device)
    generator, table = gk.Generator(session, capacity=9), session.read_param("table.weight")
    session.set_parameter("table.weight", table * np.nan)
    with pytest.raises(gk.InputError, match="not finite"):
        generator.generate([1], 8)
    session.set_parameter("table.weight", table)
    assert_greedy(g, [1], generator.generate([1], 4), 4)


def test_a_tokens_plan_has_six_dispatches_a_layer_and_follows_the_length(any_device, tmp_path):
    def plan(layers, capacity, length):
        g = gk.load_pretrained(saved(tmp_path / f"{layers}-{length}", LLAMA | {"num_hidden_layers": layers}))
        with gk.Generator(g, capacity=capacity, device=any_device, precision="bf16") as generator:
            return drafted(generator, parts_of(generator).stages.layout.stage_for(TOKEN, length))

    small, large = plan(2, 512, 1), plan(2, 2**14, 512)
    assert small.dispatches == large.dispatches and small.buffers == large.buffers
    assert len(plan(3, 512, 1).dispatches) - len(small.dispatches) == 6
    assert {x.type.dtype for x in small.buffers if "cache" in (x.slot or "")} == {"bfloat16"}


def test_the_kernels_compile_for_cuda_in_bf16(any_device, tmp_path):
    pytest.importorskip("cuda.bindings")
    g = gk.load_pretrained(saved(tmp_path, LLAMA | {"num_hidden_layers": 1, "head_dim": 64}))
    with gk.Generator(g, capacity=1024, device=any_device, precision="bf16") as generator:
        for stage in (Stage(TOKEN, 1024), Stage(READ, 1024), Stage(sampling.TOP_K), Stage(sampling.DRAW)):
            compiler, entry, schema = for_an_h200(generator, stage)
            plan = compiler.plan(entry, schema)
            assert plan.binaries and all(binary.startswith(b"\x7fELF") for binary in plan.binaries)


MIXING = {
    "attention": lambda g, x: gk.nn.Attention(g, "mix", 6, 1)(x),
    "mean": lambda g, x: x - g.mean(x, 1, True),
    "slice": lambda g, x: x[:, ::-1],
    "pad": lambda g, x: g.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1],
    "matmul_at": lambda g, x: x @ g.matmul_at(x, x),
    "reshape": lambda g, x: g.reshape(g.transpose(x, (0, 2, 1)), x.shape),
    "reshape of copies": lambda g, x: (
        x + g.transpose(g.reshape(g.broadcast_to(np.arange(6.0), x.shape[1:]), (6, -1)))
    ),
    "div": lambda g, x: x / x.shape[1],
    "take": lambda g, x: g.take(x, g.argmax(x[0], -1), 1),
    "matmul": lambda g, x: g.matmul_bt(x, x) @ x,
    "attention with a mask that shows the next token": lambda g, x: g.attention(
        x[:, None], x[:, None], x[:, None], mask=g._iota(x.shape[1]) < g._iota(x.shape[1], 1) + 2
    )[:, 0],
    "cumsum": lambda g, x: x * g.cumsum(g.broadcast_to(1.0, (x.shape[1], 1)), 0, reverse=True),
    "random_normal": lambda g, x: x + g.random_normal([6]),
}


@pytest.mark.parametrize("operator", MIXING)
def test_a_model_that_a_cache_cannot_serve_is_refused(operator):
    with pytest.raises(
        gk.GraphError, match=rf"its {operator.split()[0]} may mix positions[\s\S]*test_generation\.py"
    ):
        gk.Generator(tiny(MIXING[operator]))


def test_bad_arguments_are_named(any_device):
    for g, words in (
        (tiny(lambda g, x: x, [1, 8]), "named length"),
        (tiny(lambda g, x: g.sum(x)), "an output of"),
        (tiny(lambda g, x: x * g.input("gain", ["batch", "seq", 1])), "cannot know .*'gain'"),
        (tiny(lambda g, x: x, [2, "seq"]), "batch must be 2"),
    ):
        with pytest.raises(gk.GradkilnError, match=words):
            gk.Generator(g)
    generator = gk.Generator(tiny(lambda g, x: x), capacity=8, device=any_device)
    assert generator.generate([1], 0) == []
    for prompt, settings, words in (
        ("once", {}, "tokenizer"),
        ([], {}, "one or more token ids"),
        ([1.5], {}, "one or more token ids"),
        ([6], {}, "token 6 is out of range"),
        ([[1], [2]], {}, "batch=1"),
        ([1] * 5, {}, "need a capacity of 9"),
        ([1], {"stop": 6}, "stop token 6"),
        ([1], {"top_k": 3}, "top_k needs a temperature"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty must be"),
        ([1], {"temprature": 1}, "did you mean 'temperature'"),
        ([1], {"inputs": {"x": 1}}, "takes no input 'x'"),
        ([1], {"temperature": -1}, "temperature must be"),
        ([1], {"temperature": 1, "top_p": 0}, "top_p must be"),
    ):
        with pytest.raises(gk.InputError, match=words):
            generator.generate(prompt, 4, **settings)
