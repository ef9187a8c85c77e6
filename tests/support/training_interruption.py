"""Simulate Ctrl-C during training."""

from unittest.mock import patch

from histoatlas_core.training.trainer import Trainer


def interrupt_training_after(steps):
    run_step = Trainer.run_step

    def run_step_or_interrupt(trainer):
        if trainer.completed_steps == steps:
            raise KeyboardInterrupt
        return run_step(trainer)

    return patch.object(Trainer, "run_step", run_step_or_interrupt)
