"""network_class_path: start the bias of an fm or a deepfm at the click rate `hyper_parameters.prior_ctr`."""

import math

from paddlerec.core.trainers.framework.network import NetworkBase
from paddlerec.core.utils import envs


class Network(NetworkBase):
    def build_network(self, context):
        rate = envs.get_global_env("hyper_parameters.prior_ctr", 0.5)
        for phase in context["phases"]:
            context["model"][phase["name"]]["model"].bias.data.fill_(math.log(rate / (1 - rate)))
        context["status"] = "startup_pass"
