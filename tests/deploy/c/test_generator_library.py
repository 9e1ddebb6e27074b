import subprocess

import numpy as np

import gradkiln as gk
from gradkiln.deploy.c.library import write_library
from gradkiln.deploy.module.archive import read_module
from gradkiln.frontend.generation import caches

from support.generation import KEPT_GENERATOR, assert_greedy, translator
from support.libraries import FINDS_DRIVER, ON_TOKEN, GeneratorLibrary
from support.modules import runs_kept
from support.paths import EXAMPLES
from support.pretrained import LLAMA, saved

OK, BAD_ARGUMENT, SIZES_NOT_BUILT, OUT_OF_RANGE, TOO_LONG = 0, 1, 4, 5, 12
PROMPTS = [list(range(3, 12)), list(range(20, 33))]


def test_it_writes_what_the_generator_does(cc, target, tmp_path, monkeypatch):
    monkeypatch.setattr(caches, "PAGE", 16)
    g = gk.load_pretrained(saved(tmp_path / "llama", LLAMA | {"num_hidden_layers": 1}), weights="nf4")
    config = {"begin_suppress_tokens": list(range(40))}
    with gk.Generator(g, capacity=24, batch=2, device=target, generation_config=config) as generator:
        gk.export(generator, tmp_path / "model.gkm")
    write_library(tmp_path / "libmodel.so", *read_module(tmp_path / "model.gkm"))
    library, drawn = GeneratorLibrary(tmp_path / "libmodel.so"), {"temperature": 2, "top_k": 9, "top_p": 0.9}
    with gk.load_generator(tmp_path / "model.gkm", target) as loaded:
        greedy = loaded.generate(PROMPTS, 11)
        for keywords in ({}, {"stop": [greedy[0][4]]}, drawn | {"repetition_penalty": 3, "seed": 2**31 + 5}):
            assert library.generate(PROMPTS, 11, **keywords) == (OK, loaded.generate(PROMPTS, 11, **keywords))
    assert greedy[0][0] >= 40
    with gk.build_inference_session(g, device=target) as session:
        (logits,) = session.run({"input_ids": [PROMPTS[0] + greedy[0][:-1]]})
    assert logits[0, -10:].argmax(-1).tolist() == greedy[0][1:]

    heard = []
    until_three = ON_TOKEN(lambda _, row, token: heard.append(token) or len(heard) == 3)
    assert library.generate(PROMPTS[:1], 11, on_token=until_three) == (OK, [greedy[0][:3]]) == (OK, [heard])
    for prompts, count, keywords, status in (
        (PROMPTS, 12, {}, TOO_LONG),
        (PROMPTS * 2, 1, {}, BAD_ARGUMENT),
        ([[]], 1, {}, BAD_ARGUMENT),
        ([[53]], 1, {}, OUT_OF_RANGE),
        ([[1]], 1, {"temperature": np.nan}, BAD_ARGUMENT),
        ([[1]], 0, {}, OK),
    ):
        assert library.generate(prompts, count, **keywords) == (status, [[]] * len(prompts))
    library.close()

    linking = ["-I.", "-L.", "-lmodel", "-Wl,-rpath,$ORIGIN"]
    subprocess.run([*cc, EXAMPLES / "generate.c", *linking, "-o", "generate"], cwd=tmp_path, check=True)
    command = [tmp_path / "generate", "11", *map(str, PROMPTS[0])]
    printed = subprocess.run(command, capture_output=True, env=FINDS_DRIVER, check=True).stdout
    assert list(map(int, printed.split())) == greedy[0]


@runs_kept
def test_an_encoder_takes_any_length_up_to_its_bound(cc, tmp_path):
    write_library(tmp_path / "libkept.so", *read_module(KEPT_GENERATOR))
    library, prompt = GeneratorLibrary(tmp_path / "libkept.so"), [2, 0, 5, 1, 1, 3, 4]

    def generate(ids):
        inputs = {"input_ids": np.array([ids], "int32")}
        return library.generate([prompt], 5, sizes={"source": len(ids)}, inputs=inputs)

    for ids in ([4, 9, 0, 3, 3, 7, 1, 2], [10, 6, 5]):
        status, (text,) = generate(ids)
        assert status == OK
        assert_greedy(translator(), prompt, text, 5, {"input_ids": [ids]})
    assert (generate([1] * 9)[0], generate([11])[0]) == (SIZES_NOT_BUILT, OUT_OF_RANGE)
    assert library.generate([prompt], 1)[0] == BAD_ARGUMENT
    library.close()
