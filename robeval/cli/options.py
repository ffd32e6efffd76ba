"""Options that several commands share. Each is also a key of a spec file."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

from robeval.runs.catalog import flattened, parse_assignments, read_toml

Command = TypeVar("Command", bound=Callable[..., None])
Options = dict[str, Any]


def option(kind: Any, metavar: str | None, text: str, *names: str) -> Any:
    return Annotated[kind | None, Option(*names, metavar=metavar, help=text, show_default=False)]


SpecFile = Annotated[
    Path | None, Argument(metavar="[SPEC.toml]", help="Settings that the options override.")
]
DryRun = Annotated[bool, Option("--dry-run", help="Check, describe and estimate only.")]
MODELS = {
    "defense": option(str, "NAME|FILE", "Default: pocket."),
    "classifier": option(str, "REF", "Default: pocket."),
    "data": option(str, "REF", "Default: cifar10-sample."),
    "set": option(list[str], "KEY=VALUE", "Change a setting, as in diffusion.t=50."),
    "device": option(str, "D", "cpu, cuda or cuda:N; cuda if present."),
}
SAMPLE = {
    "n": option(int, "N", "Images. Default: up to 512.", "-n"),
    "subset": option(str, "NAME", "first, spread, lee-kim or one-per-class."),
    "image_size": option(int, "PIXELS", "Resize and crop image files to this square."),
    "seed": option(int, "S", "Default: 0."),
    "out": option(Path, "DIR", "The folder for the results. Default: under robeval-runs/."),
}
THREAT = {
    "attacks": option(list[str], "NAME|FILE", "May be repeated. Default: ladder.", "--attack"),
    "norm": option(str, "linf|l2", "Default: linf."),
    "eps": option(str, "RADIUS", "Default: 8/255; 0.5 for l2."),
}
VERDICT = {
    "draws": option(int, "N", "Verdict draws. Default: 4."),
    "selection_draws": option(int, "N", "Default: 2."),
    "clean_n": option(int, "N", "Also measure clean accuracy on N images."),
    "extra": option(list[str], "VERDICT", "Also judge by known-noise or 8-bit. May be repeated."),
    "thorough": option(bool, None, "Run every diagnostic, whatever it costs.", "--thorough"),
    "fallback": option(bool, None, "Add attacks if a gradient is masked. Default: on."),
}
LAUNCH = {
    "workers": option(int, "N", "Processes, one a device; with --slurm, array tasks."),
    "shard": option(str, "I/N", "Do only this share of the work."),
    "slurm": option(
        list[str], "KEY=VALUE", "Submit to Slurm with this setting, as in partition=gpu."
    ),
    "threads": option(int, "N", "For each worker. Default: its share of the cores."),
    "memory": option(
        str, "SIZE", "For each worker's graphs, as in 8GB. Default: 60% of its share."
    ),
    "unit_size": option(int, "N", "Images in a work unit."),
    "save_every": option(float, "SECONDS", "Between saves inside a unit. Default: 30."),
}


RUN = MODELS | THREAT | SAMPLE | VERDICT | LAUNCH


def taking(*groups: Options) -> Callable[[Command], Command]:
    """Give a command that has `**options` these, in the signature that typer reads."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        *own, _ = signature.parameters.values()
        shared = {name: kind for group in groups for name, kind in group.items()}
        keyword = inspect.Parameter.KEYWORD_ONLY
        added = [
            inspect.Parameter(n, keyword, default=None, annotation=k) for n, k in shared.items()
        ]
        vars(command)["__signature__"] = signature.replace(parameters=[*own, *added])
        command.__annotations__ |= shared
        return command

    return decorate


def settings(file: Path | None, options: Options, stored: Options | None = None) -> Options:
    """The options that were given, over the file's settings or a stored run's."""
    merged = read_toml(file) if file else dict(stored or {})
    for key, value in options.items():
        if value not in (None, []):
            is_table = key in ("set", "slurm")
            merged[key] = (
                flattened(merged.get(key, {})) | parse_assignments(value) if is_table else value
            )
    return merged
