"""Convert one of NVIDIA's EDM pickles into the plain weights that `edm:FILE` reads.

This RUNS THE CODE EMBEDDED IN THE PICKLE, with your permissions: use it only on a file you trust.
That code needs a checkout of https://github.com/NVlabs/edm on the path:

    PYTHONPATH=path/to/edm python scripts/convert_edm.py edm-cifar10-32x32-uncond-vp.pkl \\
        edm-cifar10-32x32-uncond-vp.safetensors

The result keeps the licence of the weights, CC BY-NC-SA 4.0.
"""

import argparse
import pickle
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file


class ConversionError(Exception):
    """One line: the cause and the remedy."""


def convert(source: Path, target: Path) -> None:
    if target.suffix != ".safetensors":
        raise ConversionError(f"'{target}' would not be read back. End its name in .safetensors.")
    try:
        with source.open("rb") as file:
            snapshot = pickle.load(file)
    except ModuleNotFoundError as error:
        raise ConversionError(
            f"The pickle needs the module '{error.name}'. "
            "Put a checkout of NVlabs/edm on PYTHONPATH and install what it imports."
        ) from error
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise ConversionError(f"Cannot read '{source}' ({error!r}). Check the file.") from error
    network = snapshot.get("ema") if isinstance(snapshot, dict) else None
    # The baseline-* files have the same keys under another preconditioning, and a state dict
    # records neither that nor sigma_data, so only here can they be told apart.
    if type(network).__name__ != "EDMPrecond" or getattr(network, "sigma_data", None) != 0.5:
        raise ConversionError(
            f"'{source}' has no EDMPrecond with sigma_data 0.5 under 'ema'. "
            "Use an edm-* file, such as edm-cifar10-32x32-uncond-vp.pkl, not a baseline-* one."
        )
    weights = {key: value.contiguous().clone() for key, value in network.state_dict().items()}
    try:
        save_file(weights, target)
    except (OSError, SafetensorError) as error:
        raise ConversionError(f"Cannot write '{target}' ({error}). Check its folder.") from error


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path, help="NVIDIA's .pkl file; its code will be run")
    parser.add_argument("target", type=Path, help="the .safetensors file to write")
    arguments = parser.parse_args()
    try:
        convert(arguments.source, arguments.target)
    except ConversionError as error:
        parser.exit(2, f"{error}\n")
    print(f"Wrote {arguments.target}. Name it as edm:{arguments.target}")


if __name__ == "__main__":
    main()
