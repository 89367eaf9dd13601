"""terminal_class_path: leave a marker beside the checkpoints."""

import json
from pathlib import Path

from paddlerec.core.trainers.framework.terminal import TerminalBase
from paddlerec.core.utils import envs


class Terminal(TerminalBase):
    def terminal(self, context):
        folder = envs.get_global_env(f"runner.{context['runner_name']}.save_checkpoint_path")
        about = {"runner": context["runner_name"], "files": context["file_list"]}
        Path(folder, "finished.json").write_text(json.dumps(about))
