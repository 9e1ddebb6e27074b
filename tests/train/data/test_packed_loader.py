import numpy as np
import pytest

import gradkiln as gk


def texts_in(loader):
    found = []
    for batch in loader:
        for ids, positions, labels in zip(
            *(batch[x] for x in ("input_ids", "position_ids", "labels")), strict=True
        ):
            for piece in np.split(np.arange(len(ids)), np.flatnonzero(positions == 0)[1:]):
                assert positions[piece].tolist() == list(range(len(piece)))
                found += [(ids[piece].tolist(), labels[piece].tolist())] * bool((labels[piece] != -100).any())
    return sorted(found)


def test_each_text_is_whole_and_once_in_nearly_full_rows():
    rng = np.random.default_rng(0)
    texts = [rng.integers(99, size=size).tolist() for size in rng.integers(2, 40, 300)]
    loader = gk.DataLoader.packed(iter(texts), 61, batch_size=7)
    assert texts_in(loader) == sorted((text[:-1], text[1:]) for text in texts)
    assert sum(len(text) - 1 for text in texts) > 0.98 * 61 * loader.num_samples


def test_a_long_text_is_never_cut_without_a_word(caplog):
    late = {"input_ids": [1, 2, 3, 4, 5], "labels": [-100] * 4 + [5], "source": "chat.jsonl, line 9"}
    texts = [[7, 8, 9, 6], [1, 2, 3, 4, 5, 6], late]
    with pytest.raises(gk.DataError, match=r"2 of 3 texts \(text 1 needs 5; chat.jsonl, line 9 needs 4\)"):
        gk.DataLoader.packed(texts, 3, batch_size=1)
    short = ([7, 8, 9], [8, 9, 6])
    assert texts_in(gk.DataLoader.packed(texts, 3, batch_size=1, too_long="skip")) == [short]
    assert "which are left out" in caplog.text
    assert texts_in(gk.DataLoader.packed(texts, 3, batch_size=1, too_long="cut")) == [
        ([1, 2, 3], [2, 3, 4]),
        short,
    ]
    assert "lose their ends; 1 of them keep no label" in caplog.text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("some words", "text 1: its ids must be a list of integers"),
        ([1.5, 2.0], "list of integers"),
        ([2**40, 1], "32 bits"),
        ([], "text 1 has nothing to learn"),
        ([4], "nothing to learn"),
        ({"input_ids": [1, 2], "labels": [2]}, "2 ids but 1 labels"),
        ({"ids": [1, 2]}, "got None"),
    ],
)
def test_a_bad_text_is_named(text, words):
    with pytest.raises(gk.DataError, match=words):
        gk.DataLoader.packed([[1, 2], text], 8, batch_size=1)
