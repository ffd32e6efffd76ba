"""`pocket`: the small x2 network that ships in the package."""

from robeval.models.architectures.pocket import WEIGHTS
from robeval.models.network import Network
from robeval.models.upscalers import spandrel


def load(_: str, scale: int) -> Network:
    return spandrel.load(str(WEIGHTS / "upscaler.safetensors"), scale, "pocket")
