"""runner_class_path: an epoch loop of one's own, which stops once the AUC reaches the runner's `stop_at_auc`."""

from paddlerec.core.trainers.framework.runner import RunnerBase
from paddlerec.core.utils import envs


class Runner(RunnerBase):
    def run(self, context):
        runner = f"runner.{context['runner_name']}"
        for epoch in range(1 if context["is_infer"] else envs.get_global_env("epochs", 1, runner)):
            context["current_epoch"] = epoch
            aucs = [self._run(context, phase).get("auc") or 0 for phase in context["phases"]]
            self.save(context, epoch_id=epoch)
            if min(aucs) >= envs.get_global_env("stop_at_auc", 1, runner):
                break
        context["status"] = "terminal_pass"
