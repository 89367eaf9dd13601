"""engine.file: takes over each runner, and here times the usual trainer."""

import time

from paddlerec.core.trainers.general_trainer import GeneralTrainer


class UserDefineTraining:
    def __init__(self, config):
        self.config = config

    def run(self):
        started = time.perf_counter()
        GeneralTrainer(self.config).run()
        print(f"{self.config} took {time.perf_counter() - started:.1f} s")
