"""`robeval certify`."""

from typing import Any

from robeval.cli.options import LAUNCH, MODELS, SAMPLE, DryRun, SpecFile, option, settings, taking

SMOOTHING = {
    "sigmas": option(list[str], "S", "May be repeated. Default: 0.25, 0.5 and 1.", "--sigma"),
    "timesteps": option(
        list[int], "I", "The denoiser's 0-based index, for each sigma.", "--timestep"
    ),
    "draws": option(int, "N", "Draws that bound the class's probability. Default: 1000."),
    "selection_draws": option(int, "N", "Draws that choose the class. Default: 100."),
    "alpha": option(float, "P", "The chance of a wrong certificate. Default: 0.001."),
}


@taking(MODELS, SMOOTHING, SAMPLE, LAUNCH)
def certify(spec: SpecFile = None, dry_run: DryRun = False, **options: Any) -> None:
    """Certify L2 radii by denoised smoothing."""
    from robeval.cli.jobs import carry_out
    from robeval.runs.spec import CertifySpec

    carry_out(CertifySpec(**settings(spec, options)), dry_run)
