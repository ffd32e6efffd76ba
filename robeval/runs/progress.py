"""One progress bar for a whole run, in units of work so that its ETA holds across phases."""

from tqdm import tqdm


class Progress(tqdm):  # type: ignore[misc]
    def __init__(self, total: float, visible: bool) -> None:
        super().__init__(
            total=total,
            disable=not (visible and total),
            leave=False,
            smoothing=0,
            mininterval=1,
            miniters=0,
            bar_format="{percentage:3.0f}%|{bar:30}| {elapsed} elapsed, ETA {remaining}  {desc}",
        )

    def advance(self, activity: str, work: float) -> None:
        self.set_description_str(activity, refresh=False)
        self.update(min(work, self.total - self.n))
