"""`nn.loop` and `nn.train_step`, on a quadratic loss."""

import numpy as np
import pytest
import torch

from flowmorph.jets.train.checkpoint import Checkpoint
from flowmorph.nn.loop import Progress, Schedule, ValidationResult, WeightAveraging, run_training
from flowmorph.nn.soap import Soap
from flowmorph.nn.train_step import TrainStep


class QuadraticObjective:
    """Half the squared distance of a weight from a target. It records the weight before each step."""

    def __init__(self, interrupt_step=None):
        self.weight = torch.zeros(2, 3, 4)
        self.target = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0))
        self.trajectory = []
        self.interrupt_step = interrupt_step

    def get_batch(self, step_index):
        if step_index == self.interrupt_step:
            raise KeyboardInterrupt
        self.trajectory.append(self.weight.clone())
        return [self.target]

    def compute_gradients(self, target):
        self.weight.grad = self.weight - target


class ScriptedValidator:
    """Validates every 10 steps. `last_accepted_steps` is the last step that each of the two matrices accepts."""

    def __init__(self, last_accepted_steps):
        self.last_accepted_steps = torch.tensor(last_accepted_steps)
        self.validated_steps = []

    def is_due(self, step_count):
        return step_count % 10 == 0

    def validate(self, progress):
        self.validated_steps.append(progress.steps)
        is_accepted = progress.steps <= self.last_accepted_steps
        return ValidationResult(-progress.steps, bool(is_accepted.any()), is_accepted)


def train(objective, steps, frozen_masks=(), **options):
    train_step = TrainStep(objective, Soap([[objective.weight]], concatenate=True), frozen_masks)
    schedule = Schedule(peak_learning_rate=0.1, warmup_steps=5, steps=steps)
    return run_training(train_step, {"weight": objective.weight}, schedule, **options)


def test_schedule_warms_up_and_decays_by_steps_or_time():
    settings = {"peak_learning_rate": 2.0, "warmup_steps": 10, "decay_fraction": 0.5}
    for schedule in (Schedule(steps=100, **settings), Schedule(steps=None, seconds=300, **settings)):
        rates = [schedule.get_learning_rate(Progress(steps=n, seconds=3 * n)) for n in (0, 4, 9, 50, 75, 99)]
        assert rates == pytest.approx([0.2, 1, 2, 2, 1, 0.04])


def test_run_training_restores_each_matrix_and_stops_early():
    objective, validator = QuadraticObjective(), ScriptedValidator([10, 30])
    progress = train(objective, 100, validator=validator, early_stopping_rounds=2)
    assert (progress.steps, progress.best_step, progress.best_loss) == (50, 30, -30)
    assert validator.validated_steps == [0, 10, 20, 30, 40, 50]
    assert torch.equal(objective.weight[0], objective.trajectory[10][0])
    assert torch.equal(objective.weight[1], objective.trajectory[30][1])


@pytest.mark.parametrize(("steps", "expected_steps"), [(20, [0, 10, 20]), (13, [0, 10, 13])])
def test_run_training_validates_last_step_once(steps, expected_steps):
    validator = ScriptedValidator([99, 99])
    train(QuadraticObjective(), steps, validator=validator)
    assert validator.validated_steps == expected_steps


def test_weight_averaging_gives_mean_of_trajectory():
    objective, average = QuadraticObjective(), torch.zeros(2, 3, 4)
    train(objective, 20, averaging=WeightAveraging({"weight": average}, lambda step_index: 1 / (step_index + 1)))
    torch.testing.assert_close(average, torch.stack([*objective.trajectory[1:], objective.weight]).mean(dim=0))


def test_train_step_leaves_frozen_elements_unchanged():
    objective = QuadraticObjective()
    is_frozen = torch.arange(4) == 1
    train(objective, 300, [(objective.weight, is_frozen)])
    assert not objective.weight[..., is_frozen].any()
    torch.testing.assert_close(objective.weight[..., ~is_frozen], objective.target[..., ~is_frozen], atol=0.02, rtol=0)


def test_run_training_resumes_averages_and_early_stopping(tmp_path):
    def train_average(checkpoint=None, interrupt_step=None):
        averaging = WeightAveraging({"weight": torch.zeros(2, 3, 4)}, lambda _: 0.1)
        options = {"averaging": averaging, "validator": ScriptedValidator([10, 50]), "early_stopping_rounds": 2}
        progress = train(QuadraticObjective(interrupt_step), 100, checkpoint=checkpoint, **options)
        return progress.steps, averaging.averages["weight"].numpy()

    checkpoint = Checkpoint(tmp_path / "checkpoint", "fingerprint")
    for interrupt_step in (45, 65):
        with pytest.raises(KeyboardInterrupt):
            train_average(checkpoint, interrupt_step)
    np.testing.assert_equal(train_average(checkpoint, interrupt_step=64), train_average())
