"""`robeval verify`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from robeval.cli.options import MODELS, settings, taking
from robeval.errors import InputError
from robeval.runs.catalog import entries


@taking(MODELS)
def verify(
    folder: Annotated[Path, Argument(metavar="DIR", help="A finished run.")],
    draws: Annotated[int | None, Option(metavar="N", help="Default: as in the run.")] = None,
    seed: Annotated[int, Option(metavar="S", help="Each gives other draws.")] = 0,
    **options: Any,
) -> None:
    """Check a run's images against the threat model, and score them on new draws.

    This loads the models that the run names, or those that the options name.
    """
    from robeval.reports import wording
    from robeval.runs.loading import ALL_ATTACKS, load_defense, without
    from robeval.runs.spec import RunSpec
    from robeval.runs.store import Store
    from robeval.workflows import verification

    manifest = Store(folder).manifest()
    sources = {key: manifest.spec[key]["source"] for key in ("classifier", "data")}
    named = sources | {"defense": manifest.spec["defense"]["name"]}
    stored = named if manifest.request is None else manifest.request
    if (
        manifest.request is None
        and not any(options.values())
        and stored["defense"] not in entries("defense")
    ):
        raise InputError(
            f"'{folder}' does not say where its models are. Give --defense, --classifier and "
            "--data, or call robeval.verify with the modules."
        )
    given = settings(None, options, stored)
    spec = RunSpec(**{key: value for key, value in given.items() if key in MODELS})
    attacks = [ALL_ATTACKS, *(attack["name"] for attack in manifest.spec.get("attacks", []))]
    defense = load_defense(spec.defense, without(spec.set, attacks))
    result = verification.verify(
        folder,
        spec.classifier,
        spec.data,
        defense=defense,
        draws=draws,
        seed=seed,
        device=spec.device,
    )
    for title, own in (("Stored", result.stored), ("New draws", result.fresh)):
        print(f"{title:11}{own.accuracy:.1%} (95% interval {wording.interval(own.interval)})")
    if ids := result.outside:
        print(f"FAILED: {len(ids)} images lie outside the threat model, such as image {ids[0]}.")
    if not result.agrees:
        print("FAILED: the two differ by more than the defense's noise explains.")
    if not result.passed:
        raise Exit(1)
    print(f"All {result.fresh.n} images lie inside the threat model, and the accuracies agree.")
