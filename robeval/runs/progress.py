"""One progress bar for a whole run, in units of work so that its ETA holds across phases."""

from collections.abc import Mapping

from tqdm import tqdm

from robeval.attacks.attack import Attack
from robeval.defenses.stage import Stage
from robeval.gradients.pipeline import Pipeline


class Progress:
    """A step's work is taken to be the size of its activations."""

    def __init__(self, real: Pipeline, draws: int) -> None:
        self._step_work = {name: trait.step_bytes for name, trait in real.traits.items()}
        self.single_work = self.work(real.stages)
        self.verdict_work = self.work(real.shared) + draws * self.work(real.per_draw)
        self._bar: tqdm | None = None

    def work(self, stages: Mapping[str, Stage]) -> int:
        """Of one row, forwards."""
        return sum(self._step_work[name] * stage.forward_steps for name, stage in stages.items())

    def iteration_work(self, attack: Attack, view: Pipeline) -> int:
        draws = attack.draws if view.random else 1
        return sum(
            self._step_work[name]
            * (stage.forward_steps + stage.backward_steps)
            * (draws if name in view.per_draw else 1)
            for name, stage in view.stages.items()
        )

    def show(self, total: int, visible: bool) -> tqdm:
        self._bar = tqdm(
            total=total,
            disable=not (visible and total),
            leave=False,
            smoothing=0,
            mininterval=1,
            miniters=0,
            bar_format="{percentage:3.0f}%|{bar:30}| {elapsed} elapsed, ETA {remaining}  {desc}",
        )
        return self._bar

    def advance(self, activity: str, work: int) -> None:
        if self._bar is not None:
            self._bar.set_description_str(activity, refresh=False)
            self._bar.update(work)
