"""The public names from which a model outside this package is built. See docs/adding-a-model.md."""

from antiphon.model_defs.base.frame_session import FrameSession
from antiphon.model_defs.base.model import Model, Setup
from antiphon.model_defs.base.settings import Options, Range, Settings
from antiphon.model_defs.base.stage import Stage
from antiphon.model_defs.base.workload import StageRate, Workload
from antiphon.scheduler.session import Kind, SessionCore, SessionPlan

__all__ = [
    "FrameSession",
    "Kind",
    "Model",
    "Options",
    "Range",
    "SessionCore",
    "SessionPlan",
    "Settings",
    "Setup",
    "Stage",
    "StageRate",
    "Workload",
]
