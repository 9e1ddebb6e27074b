"""gradkiln compiles the whole training step of a network for CUDA, Vulkan or the CPU."""

from .frontend import models, nn
from .frontend.graph import Graph
from .frontend.importers import from_torch, load_onnx
from .frontend.pretrained import load_pretrained
from .frontend.tensor import Tensor
from .ir.errors import CompileError as CompileError
from .ir.errors import DataError as DataError
from .ir.errors import DeviceError as DeviceError
from .ir.errors import GradientError as GradientError
from .ir.errors import GradkilnError, ShapeError
from .ir.errors import GraphError as GraphError
from .ir.errors import InputError as InputError
from .ir.errors import TrainingError as TrainingError
from .ir.plan import ExecutionPlan
from .ir.version import __version__ as __version__
from .train import profiler, schedules
from .train.build import (
    build_inference_session,
    build_session,
    build_session_cached,
    build_session_with_report,
)
from .train.callbacks import EpochStats, LossHistory, MetricCallback, StepMetrics, TrainHistory
from .train.check import check
from .train.classification import (
    AccuracyMetric,
    F1Metric,
    PerplexityMetric,
    PrecisionMetric,
    RecallMetric,
    TopKAccuracyMetric,
)
from .train.data import DataLoader
from .train.generation import Generator
from .train.learner.builder import LearnerBuilder
from .train.learner.config import TrainingConfig
from .train.learner.learner import Learner, TrainOutput
from .train.metrics import LearningRateMetric, LossMetric, Metric, ThroughputMetric
from .train.mnist import MnistDataset
from .train.modules.export import export
from .train.modules.module import load
from .train.optimizer import Optimizer
from .train.report import OptimizeReport
from .train.session import Session
from .train.trainer import TrainConfig, Trainer
from .train.tuning.entry import tune

# The narrower errors stay reachable as attributes, for `except` clauses.
__all__ = [
    "AccuracyMetric",
    "DataLoader",
    "EpochStats",
    "ExecutionPlan",
    "F1Metric",
    "Generator",
    "GradkilnError",
    "Graph",
    "Learner",
    "LearnerBuilder",
    "LearningRateMetric",
    "LossHistory",
    "LossMetric",
    "Metric",
    "MetricCallback",
    "MnistDataset",
    "OptimizeReport",
    "Optimizer",
    "PerplexityMetric",
    "PrecisionMetric",
    "RecallMetric",
    "Session",
    "ShapeError",
    "StepMetrics",
    "Tensor",
    "ThroughputMetric",
    "TopKAccuracyMetric",
    "TrainConfig",
    "TrainHistory",
    "TrainOutput",
    "Trainer",
    "TrainingConfig",
    "build_inference_session",
    "build_session",
    "build_session_cached",
    "build_session_with_report",
    "check",
    "export",
    "from_torch",
    "load",
    "load_onnx",
    "load_pretrained",
    "models",
    "nn",
    "profiler",
    "schedules",
    "tune",
]
