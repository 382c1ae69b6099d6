"""The demo: train, apply and validate a correction on toy NanoAOD, while a subprocess generates top jets."""

from __future__ import annotations

import io
import logging
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import awkward as ak
import numpy as np
import uproot

from flowmorph import toy
from flowmorph.aliases import StrPath
from flowmorph.errors import FlowmorphError, StorageError
from flowmorph.runtime.devices import get_torch_device_name

_CONFIG_MARKER = "# Written by `flowmorph demo`.\n"
_CONFIG = f"""{_CONFIG_MARKER}mc: {{files: [mc_train.root], weight: genWeight}}
data: {{files: [data_train.root]}}
collection: Photon
features: [r9, sieie, s4, etaWidth, hoe, ecalIso]
conditions: [pt, eta, Rho_fixedGridRhoFastjetAll]
derived:
  isolation: {{expression: ecalIso + hoe * pt, cuts: [1, 3]}}
"""

logger = logging.getLogger("flowmorph")


def run_demo(
    output: StrPath = "flowmorph-demo", *, event_count: int = 40_000, device: str = "auto", progress: bool = True
) -> Path:
    """Run the demo.

    Args:
        output: The output directory. It must be new, empty, or that of an earlier demo.
        event_count: The number of events in each toy file.
        device: "auto", "cpu" or "cuda".
        progress: Whether to show the training's progress.

    Returns:
        The path of the validation report's page.

    Raises:
        StorageError: If `output` contains other files.
        DeviceError: If `device` is not available.
    """
    get_torch_device_name(device)  # raises for a missing GPU before anything is written
    directory = Path(output).absolute()
    config_path = directory / "config.yaml"
    has_earlier_demo = config_path.is_file() and config_path.read_bytes().startswith(_CONFIG_MARKER.encode())
    if directory.exists() and any(directory.iterdir()) and not has_earlier_demo:
        raise StorageError(f"{directory} contains files that are not the demo's. Choose an empty or new directory.")
    directory.mkdir(parents=True, exist_ok=True)
    config_path.write_bytes(_CONFIG.encode())

    logger.info("1/6 generating in the background: flowmorph jets generate top -n 10000 -o top_jets.hdf5")
    jets_path = directory / "top_jets.hdf5"
    with _run_in_background("jets", "generate", "top", "-n", "10000", "-o", jets_path, "--device", device, "-q"):
        _run_correction_steps(config_path, event_count, device, progress=progress)
    return directory / "report" / "index.html"


@contextmanager
def _run_in_background(*arguments: StrPath) -> Iterator[None]:
    """Run a flowmorph command in a subprocess during the block, so that both compile their kernels in parallel."""
    command = [sys.executable, "-P", "-m", "flowmorph", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield
        except BaseException:
            process.terminate()
            raise
        _, stderr = process.communicate()
    message = stderr.strip()
    if process.returncode:
        default_message = f"the background command exited with code {process.returncode}."
        raise FlowmorphError(message.removeprefix("flowmorph: error: ") or default_message)
    if message:
        logger.warning(message)


def _run_correction_steps(config_path: Path, event_count: int, device: str, *, progress: bool) -> None:
    # These imports take seconds, so they follow the start of the subprocess.
    from coffea.nanoevents import NanoAODSchema
    from coffea.processor import IterativeExecutor, Runner

    from flowmorph import plot
    from flowmorph.correction.apply.corrector import FlowCorrector
    from flowmorph.correction.batch.pipeline import apply
    from flowmorph.correction.train.pipeline import train
    from flowmorph.correction.validation.report import validate
    from flowmorph.processors import CorrectionHistograms

    directory = config_path.parent
    logger.info(f"2/6 generating toy data and simulation in {directory}")
    for seed, name in enumerate(("mc_train", "data_train", "mc", "data")):
        write_toy_nanoaod(directory / f"{name}.root", event_count, data=name.startswith("data"), seed=seed)

    logger.info("3/6 training: flowmorph train config.yaml -o photons.safetensors")
    model_path = directory / "photons.safetensors"
    train(config_path, device=device, progress=progress).save(model_path)
    corrector = FlowCorrector.from_file(model_path, device=device)

    logger.info("4/6 correcting independent events in a coffea processor")
    fileset = {name: {"files": {str(directory / f"{name}.root"): "Events"}} for name in ("mc", "data")}
    with warnings.catch_warnings(), redirect_stdout(io.StringIO()):  # coffea prints a progress bar despite `status`
        warnings.filterwarnings("ignore", "Missing cross-reference")  # the toy has photons only
        runner = Runner(IterativeExecutor(status=False), schema=NanoAODSchema, metadata_cache={})
        result = runner(fileset, processor_instance=CorrectionHistograms(corrector, weight="genWeight"))
    logger.info(result["summary"])
    figure = plot.comparisons({name: result["histograms"][name] for name in corrector.features})
    figure.savefig(directory / "before_after.png")

    logger.info("5/6 writing: flowmorph apply photons.safetensors mc.root -o corrected")
    apply(corrector, directory / "mc.root", directory / "corrected", progress=False)

    logger.info("6/6 validating: flowmorph validate photons.safetensors config.yaml -o report")
    logger.info(validate(corrector.model, config_path, directory / "report", device=device).verdict)


def write_toy_nanoaod(path: Path, events: int, *, data: bool, seed: int) -> None:
    """Write toy photons to a ROOT file in NanoAOD's layout, with one or two photons in each event.

    Args:
        path: The file to create or replace.
        events: The number of events.
        data: Whether to imitate real data. Simulation has a `genWeight`, which is negative in 5% of the events.
        seed: The random seed. Different seeds also give different event numbers.
    """
    rng = np.random.default_rng(seed)
    photon_counts = rng.integers(1, 3, events)
    total_count = int(photon_counts.sum())
    conditions = toy.conditions(rng, total_count, data)
    rho = conditions["rho"][:events]
    conditions["rho"] = np.repeat(rho, photon_counts)  # the photons of an event share its pileup
    photons = toy.photons(total_count, data, seed + 1000, given=conditions)
    del photons["rho"]
    branches = {
        "run": np.full(events, 380_000 if data else 1, np.uint32),
        "luminosityBlock": np.arange(events, dtype=np.uint32) // 1000 + 1,
        "event": np.arange(events, dtype=np.uint64) + seed * events,
        "Rho_fixedGridRhoFastjetAll": rho.astype(np.float32),
        "Photon": ak.unflatten(ak.zip(photons), photon_counts),
    }
    if not data:
        branches["genWeight"] = np.where(rng.random(events) < 0.05, -1, 1).astype(np.float32)
    branch_types = {name: ak.type(values).content for name, values in branches.items()}
    with path.open("w+b") as stream, uproot.recreate(stream) as file:
        file.mktree("Events", branch_types).extend(branches)
