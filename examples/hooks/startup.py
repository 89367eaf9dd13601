"""startup_class_path: load `init_model_path`, then halve the last layer of a dnn or a deepfm."""

from paddlerec.core.trainers.framework.startup import StartupBase


class Startup(StartupBase):
    def startup(self, context):
        self.load(context)
        for entry in context["model"].values():
            entry["model"].deep.out.weight.data /= 2
        context["status"] = "train_pass"
