"""An inspection, in words and as a figure."""

from collections.abc import Iterator

from robeval.evaluation.inspection import Inspection, Premises
from robeval.reports import plots


def stage_rows(found: Inspection) -> Iterator[list[str]]:
    yield ["Image", "Cross-entropy", "Accuracy", "Distance, first layer", "Middle", "Last"]
    for stage in found.stages:
        shown = (f"{stage.content_distance[k]:.3g}" for k in (0, len(found.layers) // 2, -1))
        yield [stage.name, f"{stage.cross_entropy:.3f}", f"{stage.accuracy:.1%}", *shown]


def premise_rows(premises: Premises) -> Iterator[list[str]]:
    order = premises.remainder_order
    yield [f"Proposition 1, for '{premises.stage}'", "Measured", "Assumed"]
    yield ["Change to a clean image (RMS, in 255ths)", f"{255 * premises.identity_error:.2f}", "0"]
    yield ["|JJu - Ju| / |Ju|", f"{premises.idempotence_error:.3f}", "0"]
    yield ["|Ju - J'u| / |Ju|", f"{premises.asymmetry:.3f}", "0"]
    yield ["Trace of J / dimensions", f"{premises.kept_dimensions:.3f}", "far below 1"]
    yield ["Gain on the adversarial perturbation", f"{premises.adversarial_gain:.3f}", "below 1"]
    yield ["Gain on a random one", f"{premises.random_gain:.3f}", "far below 1"]
    yield ["Order of the remainder in eps", "none" if order is None else f"{order:.2f}", "2"]


def figure(found: Inspection) -> bytes:
    premises = found.premises if found.premises and found.premises.remainder_order else None
    with plots.figure(3 if premises else 2) as drawing:
        distances, losses, *rest = drawing.axes
        for stage in found.stages[1:]:
            layers = range(1, len(found.layers) + 1)
            distances.plot(layers, stage.content_distance, marker=".", label=stage.name)
        distances.set(xlabel=f"Convolution of {found.features}", ylabel="Content distance")
        plots.log_scale(distances.yaxis)
        stages = found.stages[::-1]
        losses.barh([stage.name for stage in stages], [stage.cross_entropy for stage in stages])
        losses.set(xlabel="Cross-entropy")
        if premises:
            rest[0].plot(premises.scales, premises.remainders, marker="o")
            rest[0].set(xlabel="Multiple of the perturbation", ylabel="Remainder of SR (RMS)")
            plots.log_scale(rest[0].xaxis)
            plots.log_scale(rest[0].yaxis)
        plots.legend(drawing)
        return plots.rendered(drawing, "png")
