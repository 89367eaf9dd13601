"""The five stages, the loop, and what they report."""

from slotrec.training.blueprint import ModelChoice
from slotrec.training.plan import plan_job
from slotrec.training.stages import Context, Stages, run_tasks
from slotrec.training.task import Task

__all__ = ["Context", "ModelChoice", "Stages", "Task", "plan_job", "run_tasks"]
