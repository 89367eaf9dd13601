"""trainer_class: the usual stages, with one more before training."""

from paddlerec.core.trainers.general_trainer import GeneralTrainer


class UserDefineTrainer(GeneralTrainer):
    def __init__(self, config):
        super().__init__(config)
        self.regist_context_processor("describe_pass", self.describe)

    def startup(self, context):
        super().startup(context)
        context["status"] = "describe_pass"

    def describe(self, context):
        for phase, entry in context["model"].items():
            print(f"{phase} has {sum(each.numel() for each in entry['model'].parameters())} dense parameters")
        context["status"] = "train_pass"
