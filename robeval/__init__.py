"""How robust is a classifier behind a purification defense? Names load on first use."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from robeval.attacks.apgd import APGD as APGD
    from robeval.attacks.attack import Attack as Attack
    from robeval.attacks.attack import register_attack as register_attack
    from robeval.attacks.ladder import Ladder as Ladder
    from robeval.attacks.pgd import PGD as PGD
    from robeval.attacks.square import Square as Square
    from robeval.defenses.defense import Defense as Defense
    from robeval.defenses.diffusion import Diffusion as Diffusion
    from robeval.defenses.sampler import Sampler as Sampler
    from robeval.defenses.stage import Stage as Stage
    from robeval.defenses.stage import UserNetwork as UserNetwork
    from robeval.defenses.stage import register_stage as register_stage
    from robeval.defenses.super_resolution import SuperResolution as SuperResolution
    from robeval.defenses.vp_sde import VPSDE as VPSDE
    from robeval.errors import InputError as InputError
    from robeval.evaluation.report import Report as Report
    from robeval.gradients.contract import check_stage as check_stage
    from robeval.gradients.defended_model import DefendedModel as DefendedModel
    from robeval.gradients.pipeline import Objective as Objective
    from robeval.integrations.robustbench import benchmark as benchmark
    from robeval.models.classifier import load_classifier as load_classifier
    from robeval.models.denoiser import Denoiser as Denoiser
    from robeval.models.schedule import Schedule as Schedule
    from robeval.noise import Noise as Noise
    from robeval.reports.comparison import compare as compare
    from robeval.reports.notebook import load_report as load_report
    from robeval.runs.loading import load_attack as load_attack
    from robeval.runs.loading import load_defense as load_defense
    from robeval.threat import L2 as L2
    from robeval.threat import Linf as Linf
    from robeval.workflows.evaluate import certify as certify
    from robeval.workflows.evaluate import evaluate as evaluate
    from robeval.workflows.verification import verify as verify

__version__ = "0.2.0"

_MODULES = {
    "APGD": "attacks.apgd",
    "Attack": "attacks.attack",
    "DefendedModel": "gradients.defended_model",
    "Defense": "defenses.defense",
    "Denoiser": "models.denoiser",
    "Diffusion": "defenses.diffusion",
    "InputError": "errors",
    "L2": "threat",
    "Ladder": "attacks.ladder",
    "Linf": "threat",
    "Noise": "noise",
    "Objective": "gradients.pipeline",
    "PGD": "attacks.pgd",
    "Report": "evaluation.report",
    "Sampler": "defenses.sampler",
    "Schedule": "models.schedule",
    "Square": "attacks.square",
    "Stage": "defenses.stage",
    "SuperResolution": "defenses.super_resolution",
    "UserNetwork": "defenses.stage",
    "VPSDE": "defenses.vp_sde",
    "benchmark": "integrations.robustbench",
    "certify": "workflows.evaluate",
    "check_stage": "gradients.contract",
    "compare": "reports.comparison",
    "evaluate": "workflows.evaluate",
    "load_attack": "runs.loading",
    "load_classifier": "models.classifier",
    "load_defense": "runs.loading",
    "load_report": "reports.notebook",
    "register_attack": "attacks.attack",
    "register_stage": "defenses.stage",
    "verify": "workflows.verification",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'robeval' has no attribute '{name}'")
    return getattr(importlib.import_module(f"robeval.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
