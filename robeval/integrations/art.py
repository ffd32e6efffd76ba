"""To and from the Adversarial Robustness Toolbox."""

from typing import Any

from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from torch import Tensor, nn

from robeval.attacks.attack import Attack
from robeval.attacks.libraries import ART
from robeval.defenses.art_preprocessor import ARTPreprocessor
from robeval.defenses.stage import Stage
from robeval.gradients.choice import Modes
from robeval.gradients.defended_model import Attackable, wants_gradient


class _Preprocessor(PreprocessorPyTorch):  # type: ignore[misc]
    """The gradient mode lives in `forward`: ART never calls `estimate_gradient` on this path."""

    def __init__(self, purifier: Attackable) -> None:
        super().__init__(is_fitted=True, apply_fit=False, apply_predict=True)
        self.purifier = purifier

    def forward(self, x: Tensor, y: Any = None) -> tuple[Tensor, Any]:
        self.purifier.to(x.device)
        repeats = self.purifier.eot if wants_gradient(x) and y is not None else 1
        purified = self.purifier.draws(x, repeats)
        labels = y if y is None else y.repeat_interleave(purified.shape[1], dim=0)
        # ART's classifier is the user's own, and may call `.view`.
        return purified.flatten(0, 1).contiguous(), labels


def as_preprocessor(
    defense: nn.Module, gradient: Modes = "exact", eot: int = 1, **options: Any
) -> PreprocessorPyTorch:
    """For `PyTorchClassifier(preprocessing_defences=...)`, with the options of `DefendedModel`.

    A loss gradient repeats each image and label `eot` times; a prediction takes one draw.
    """
    return _Preprocessor(Attackable(defense, gradient=gradient, eot=eot, **options))


def as_stage(preprocessor: Any) -> Stage:
    """One of ART's preprocessors, for `robeval.Defense`."""
    return ARTPreprocessor(preprocessor=preprocessor)


def as_attack(attack: type, **settings: Any) -> Attack:
    """An ART evasion attack's class and arguments, with robeval's `gradient`, `draws` and so on."""
    settings.setdefault("name", f"art:{attack.__name__}")
    return ART(attack=attack, **settings)
