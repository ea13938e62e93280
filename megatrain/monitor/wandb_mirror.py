"""Sends a run's curves to Weights & Biases."""

import secrets
from pathlib import Path
from typing import Any

from megatrain.config.settings import ReportSettings
from megatrain.errors import InputError
from megatrain.utils.files import write_atomically, writing_to


class WandbMirror:
    """A resume goes on in the same run there. Curves are drawn against `iteration`, which a rollback may repeat."""

    def __init__(self, settings: ReportSettings, config: dict[str, Any], run_folder: Path | None) -> None:
        import wandb

        folder = Path(settings.wandb_save_dir or run_folder or ".").expanduser()
        with writing_to(folder / "wandb", "--wandb-save-dir"):
            identity = _identity(run_folder)
        try:
            self._run = wandb.init(
                project=settings.wandb_project,
                entity=settings.wandb_entity,
                name=settings.wandb_exp_name or (run_folder.resolve().name if run_folder else None),
                id=identity,
                resume="allow",
                dir=folder,
                config=config,
                settings=wandb.Settings(console="off"),
            )
        except (wandb.Error, ValueError) as error:
            raise InputError(
                f"Weights & Biases did not start ({' '.join(str(error).split())}); run `wandb login`, set "
                "WANDB_MODE=offline, or leave out --wandb-project"
            ) from None
        self._run.define_metric("*", step_metric="iteration")

    def log(self, iteration: int, values: dict[str, float]) -> None:
        self._run.log({"iteration": iteration, **values})

    def close(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


def _identity(run_folder: Path | None) -> str:
    if run_folder is None:
        return secrets.token_hex(8)
    if not (path := run_folder / "wandb-id.txt").exists():
        write_atomically(path, secrets.token_hex(8))
    return path.read_text(errors="replace").strip()
