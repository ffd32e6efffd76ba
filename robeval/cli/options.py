"""Options that several commands share."""

from typing import Annotated

from typer import Option

Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a setting, as in diffusion.t=50."),
]
Device = Annotated[str | None, Option(metavar="D", help="cpu, cuda or cuda:N; cuda if present.")]
