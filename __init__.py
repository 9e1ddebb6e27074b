"""gradkiln compiles the whole training step of a network for CUDA, Vulkan or the CPU."""

from .deploy.exchange.load_adapter import load_adapter
from .deploy.exchange.save_adapter import save_adapter
from .deploy.exchange.save_pretrained import save_pretrained
from .deploy.export.export import export
from .deploy.generate.generator import Generator
from .deploy.generate.loaded import load_generator
from .deploy.module.module import load
from .frontend import models, nn
from .frontend.graph import Graph
from .frontend.importers import from_torch, load_onnx
from .frontend.pretrained import load_pretrained
from .frontend.tensor import Tensor
from .ir.plan import ExecutionPlan
from .ir.support.errors import CompileError as CompileError
from .ir.support.errors import DataError as DataError
from .ir.support.errors import DeviceError as DeviceError
from .ir.support.errors import GradientError as GradientError
from .ir.support.errors import GradkilnError, ShapeError
from .ir.support.errors import GraphError as GraphError
from .ir.support.errors import InputError as InputError
from .ir.support.errors import TrainingError as TrainingError
from .ir.support.version import __version__ as __version__
from .tools.check.check import check
from .tools.profile import profiler
from .tools.tune.entry import tune
from .train.build.report import OptimizeReport
from .train.build.sessions import (
    build_inference_session,
    build_session,
    build_session_cached,
    build_session_with_report,
)
from .train.callbacks import EpochStats, LossHistory, MetricCallback, StepMetrics, TrainHistory
from .train.data.chats import read_chats
from .train.data.loader import DataLoader
from .train.data.mnist import MnistDataset
from .train.learner.builder import LearnerBuilder
from .train.learner.config import TrainingConfig
from .train.learner.learner import Learner, TrainOutput
from .train.metrics.classification import (
    AccuracyMetric,
    F1Metric,
    PerplexityMetric,
    PrecisionMetric,
    RecallMetric,
    TopKAccuracyMetric,
)
from .train.metrics.metric import LearningRateMetric, LossMetric, Metric, ThroughputMetric
from .train.optim import schedules
from .train.optim.optimizer import Optimizer
from .train.pytorch.entry import compile
from .train.session import Session
from .train.trainer import TrainConfig, Trainer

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
    "compile",
    "export",
    "from_torch",
    "load",
    "load_adapter",
    "load_generator",
    "load_onnx",
    "load_pretrained",
    "models",
    "nn",
    "profiler",
    "read_chats",
    "save_adapter",
    "save_pretrained",
    "schedules",
    "tune",
]
