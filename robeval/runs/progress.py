"""One progress bar for a whole run, in units of work so that its ETA holds across phases."""

import sys

from tqdm import tqdm


class Progress(tqdm):  # type: ignore[misc]
    def __init__(self, total: float, visible: bool) -> None:
        super().__init__(
            total=total,
            disable=not (visible and total),
            leave=False,
            smoothing=0,
            # A job's log keeps every refresh.
            mininterval=1 if sys.stderr.isatty() else 10,
            miniters=0,
            bar_format="{percentage:3.0f}%|{bar:30}| {elapsed} elapsed, ETA {remaining}  {desc}",
        )

    def advance(self, activity: str, work: float) -> None:
        self.set_description_str(activity, refresh=False)
        self.update(min(work, self.total - self.n))
