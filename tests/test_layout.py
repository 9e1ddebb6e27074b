import re
import tomllib

import pytest

import gradkiln
from gradkiln.ir.support.source_tree import PACKAGES

from support.paths import ROOT

SOURCES = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]


def test_every_folder_is_packaged():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {".".join(["gradkiln", *path.relative_to(ROOT).parts[:-1]]) for path in SOURCES}
    assert set(listed) == folders | {"gradkiln"}


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            assert not anchor or anchor in _anchors(target), f"{page.name} links to {file}#{anchor}"


def test_the_readmes_graph_learns(any_device, monkeypatch):
    monkeypatch.setenv("GRADKILN_DEVICE", any_device)
    code = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[-1]
    names = {}
    exec(code, names)
    assert names["accuracy"] > 0.95


PUBLIC = """
AccuracyMetric DataLoader EpochStats ExecutionPlan F1Metric Generator GradkilnError Graph Learner
LearnerBuilder LearningRateMetric LossHistory LossMetric Metric MetricCallback MnistDataset OptimizeReport
Optimizer PerplexityMetric PrecisionMetric RecallMetric Session ShapeError StepMetrics Tensor ThroughputMetric
TopKAccuracyMetric TrainConfig TrainHistory TrainOutput Trainer TrainingConfig build_inference_session
build_session build_session_cached build_session_with_report check compile export from_torch load load_adapter
load_generator load_onnx load_pretrained models nn profiler read_chats save_adapter save_pretrained schedules
tune
"""


def test_the_public_names_are_these_and_each_is_documented():
    assert sorted(gradkiln.__all__) == PUBLIC.split()
    pages = " ".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    assert [name for name in gradkiln.__all__ if not re.search(rf"\b{name}\b", pages)] == []


@pytest.mark.parametrize("kind", ["Compile", "Data", "Device", "Gradient", "Graph", "Input", "Training"])
def test_each_kind_of_error_can_be_caught_by_name(kind):
    assert issubclass(getattr(gradkiln, f"{kind}Error"), gradkiln.GradkilnError)
