"""instance_class_path: say who this process is."""

from paddlerec.core.trainers.framework.instance import InstanceBase


class Instance(InstanceBase):
    def instance(self, context):
        fleet, runner = context["fleet"], context["runner_name"]
        print(f"worker {fleet.worker_index()} of {fleet.worker_num()} runs {runner} on {context['device']}")
        context["status"] = "network_pass"
