"""`JetGenerator`: generate jets as padded arrays, as four-momenta and as files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np

from flowmorph.aliases import Array, StrPath
from flowmorph.errors import ConfigError
from flowmorph.jets.data.kinematics import MASK, PT
from flowmorph.jets.data.sample import Jets
from flowmorph.jets.flows.engine import get_engine
from flowmorph.jets.generate.request import JetConditions, JetRequest, parse_conditions, require_nonnegative_integer
from flowmorph.jets.generate.sampling import JetKinematics, JetSampler, SampledJets
from flowmorph.jets.model.model import JetModel
from flowmorph.runtime.devices import check_device, run_on_device
from flowmorph.runtime.host import Device
from flowmorph.runtime.randomness import compute_row_keys
from flowmorph.runtime.threads import check_threads, split_into_blocks

if TYPE_CHECKING:
    import awkward as ak

JETS_PER_BLOCK = 2048  # that one thread generates at a time
SLOTS_PER_BATCH = 1 << 20  # the approximate size of a streamed batch
BYTES_PER_SLOT = 150  # of working memory


class JetGenerator:
    """Generate jets from a trained model.

    Jet number k of a seed is the same for any batch size, number of threads or number of workers. The generator holds
    only plain data, so it is cheap to pickle.

    Args:
        model: the trained model.
        device: "auto", "cpu" or "cuda".
        threads: the number of CPU threads. The default is all cores.
    """

    def __init__(self, model: JetModel, *, device: str = "auto", threads: int | None = None) -> None:
        check_device(device)
        check_threads(threads)
        self.model = model
        self.device = device
        self.threads = threads

    @classmethod
    def from_file(cls, path: StrPath, *, device: str = "auto", threads: int | None = None) -> Self:
        """Load a model, and return its generator.

        Args:
            path: a model file, or the name of a bundled model: "gluon", "quark", "top" or "ak8".
            device: "auto", "cpu" or "cuda".
            threads: the number of CPU threads. The default is all cores.

        Raises:
            FlowmorphError: if the file is missing or is not a valid jet model.
        """
        return cls(JetModel.from_file(path), device=device, threads=threads)

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the model's classes. It is empty for a model of one unnamed class."""
        return self.model.header.labels

    def generate(
        self, n: int | None = None, *, seed: int = 0, start: int = 0, **conditions: Unpack[JetConditions]
    ) -> Array:
        """Generate jets as a padded array.

        Args:
            n: the number of jets. The default is the length of the conditions that are arrays.
            seed: the random seed.
            start: the index of the first jet in the seed's sequence, for splitting a job.
            **conditions: `label`, `pt`, `eta`, `multiplicity`, and `mass` or `relative_constituent_mass`. Each is a
                scalar or has the shape `(n,)`. `mass` is that of the whole jet, in the unit of its pT.
                `relative_constituent_mass` is the mass of the constituents' sum, divided by the jet pT. A model of
                several classes needs the `label`. Any other omitted condition is sampled conditional on the rest.

        Returns:
            float32 `(n, n_slots, 4)`, with the columns (eta_rel, phi_rel, pt_rel, mask), in descending pT.

        Raises:
            ConfigError: if a condition is invalid, unsupported by the model, or outside its trained range.
            FlowmorphError: if the flow cannot satisfy the conditions of a jet.
        """
        n, columns = parse_conditions(self.model.header, n, conditions)
        return self._generate_padded(self._make_sampler(seed), _make_request(slice(0, n), start, columns))

    def sample(
        self, n: int | None = None, *, seed: int = 0, start: int = 0, **conditions: Unpack[JetConditions]
    ) -> Jets:
        """Generate jets together with their pT, eta, mass and particle types.

        Args:
            n: the number of jets.
            seed: the random seed.
            start: the index of the first jet in the seed's sequence.
            **conditions: as in `generate`.

        Returns:
            The same jets as `generate` returns. They have a pT, eta and mass if the model has a pT, or `pt` is passed.
        """
        header = self.model.header
        sampler = self._make_sampler(seed)
        n, columns = parse_conditions(header, n, conditions)
        request = _make_request(slice(0, n), start, columns)
        sampled = self._run_sampler(sampler, request)
        jets = sampler.to_jets(sampled)
        if "pt" in columns or (header.pt_range and header.takes_pt):
            kinematics = sampler.sample_kinematics(request, sampled)
            jets = replace(jets, pt=kinematics.pt.copy(), eta=kinematics.eta.copy(), mass=kinematics.mass.copy())
        return jets

    def stream(
        self,
        n: int | None = None,
        *,
        batch: int | None = None,
        seed: int = 0,
        start: int = 0,
        **conditions: Unpack[JetConditions],
    ) -> Iterator[Array]:
        """Generate the jets of `generate` lazily, in batches.

        Args:
            n: the number of jets.
            seed: the random seed.
            start: the index of the first jet in the seed's sequence.
            **conditions: as in `generate`.
            batch: the maximum number of jets in a batch. The default gives about a million particle slots.

        Returns:
            An iterator over float32 arrays `(n_batch_jets, n_slots, 4)`.
        """
        n, columns = parse_conditions(self.model.header, n, conditions)
        sampler = self._make_sampler(seed)
        start = require_nonnegative_integer(start, "start")
        if batch is None:
            batch = run_on_device(self.device, self._get_batch_size)
        if require_nonnegative_integer(batch, "batch") < 1:
            raise ConfigError(f"batch must be at least 1, not {batch}.")
        requests = (_make_request(rows, start, columns) for rows in split_into_blocks(n, batch))
        return (self._generate_padded(sampler, request) for request in requests)

    def write(
        self,
        path: StrPath,
        n: int | None = None,
        *,
        seed: int = 0,
        start: int = 0,
        progress: bool = False,
        **conditions: Unpack[JetConditions],
    ) -> None:
        """Stream the jets of `sample` to a file, in constant memory.

        Args:
            path: the output file. The suffix .hdf5 or .h5 selects JetNet's layout, and .root absolute four-momenta.
            n: the number of jets.
            seed: the random seed.
            start: the index of the first jet in the seed's sequence.
            **conditions: as in `generate`.
            progress: whether to show a progress bar on a terminal.

        Raises:
            ConfigError: if the suffix or a condition is invalid.
            StorageError: if `path` exists and does not hold generated jets.
        """
        from flowmorph.jets.generate.writer import write_jets

        jet_count, columns = parse_conditions(self.model.header, n, conditions)
        sampler = self._make_sampler(seed)
        start = require_nonnegative_integer(start, "start")

        def iter_batches(device: Device, batch_size: int) -> Iterator[tuple[Jets, JetKinematics]]:
            for rows in split_into_blocks(jet_count, batch_size):
                request = _make_request(rows, start, columns)
                sampled = sampler.sample_jets(request, device, *self._get_schedule(device))
                yield sampler.to_jets(sampled), sampler.sample_kinematics(request, sampled)

        def write_file(device: Device) -> None:
            provenance = {"seed": int(seed), "start": start, "device": device.name}
            if isinstance(conditions.get("label"), str):
                provenance["label"] = conditions["label"]
            batches = iter_batches(device, self._get_batch_size(device))
            write_jets(Path(path), batches, jet_count, self.model, provenance, progress=progress)

        # A fallback to the CPU rewrites the whole file, because its metadata names a single device.
        run_on_device(self.device, write_file)

    def constituents(
        self,
        pt: Any,
        eta: Any,
        phi: Any,
        *,
        label: Any = None,
        mass: Any = None,
        seed: int = 0,
        ids: Sequence[Any] | None = None,
    ) -> ak.Array:
        """Generate absolute four-momenta for jets with known axes.

        The arguments are scalars or arrays in any nesting, and are broadcast to one shape.

        Args:
            pt: the pT of each jet.
            eta: the eta of each jet axis.
            phi: the phi of each jet axis.
            label: the class of each jet, as a name or an index in `labels`.
            mass: the mass of each whole jet. By default it is sampled conditional on the other arguments.
            seed: the random seed.
            ids: integer arrays, such as the event number, that seed each jet together with its axis. By default, its
                index in the flattened arrays is used.

        Returns:
            For each jet, a list of `vector` four-momenta, with `pdgId` and `charge` if the model has types. A jet is
            None if its pT, eta or mass is outside the trained range, or the flow cannot satisfy its `mass`.

        Raises:
            ConfigError: if the arguments do not broadcast, are not finite, or are unsupported by the model.
        """
        from flowmorph.jets.generate.nested import generate_nested_constituents

        sampler = self._make_sampler(seed, allow_empty=mass is not None)
        arguments = {"pt": pt, "eta": eta, "phi": phi, "label": label, "jet_mass": mass}
        return generate_nested_constituents(
            self.model.header, arguments, ids, lambda request: sampler.to_jets(self._run_sampler(sampler, request))
        )

    def for_events(
        self,
        events: ak.Array,
        collection: str = "FatJet",
        *,
        label: Any = None,
        label_map: Mapping[int, str] | None = None,
        mass: Any = None,
        seed: int = 0,
    ) -> ak.Array:
        """Generate `constituents` for each jet of a NanoEvents collection.

        A jet is seeded by its axis and its event's identifiers, so the result does not depend on the chunking.

        Args:
            events: the events.
            collection: the name of the jet collection.
            label: as in `constituents`, or the name of a field of the collection.
            label_map: the class name for each value of `label`. A jet with any other value gets None.
            mass: as in `constituents`, or the name of a field of the collection, such as "mass".
            seed: the random seed.

        Returns:
            The four-momenta, with the axes (event, jet, constituent).

        Raises:
            MissingColumnError: if the collection or a field does not exist.
            ConfigError: if `label_map` does not map the values of a field or an array to classes of the model.
        """
        from flowmorph.jets.generate.nested import get_constituent_arguments

        arguments = get_constituent_arguments(events, collection, self.labels, label, label_map, mass)
        return self.constituents(**arguments, seed=seed)

    def log_likelihood(self, jets: Any, *, label: Any = None, joint: bool = False) -> Array:
        """Evaluate the flow's log density of each jet's particles and their types, before the mass constraint.

        The result is log p(particles | mass, multiplicity, pT fraction, pT, eta, class), for those of the conditions
        that the flow uses. The pT fraction is the pT of the constituents' sum, divided by the jet pT.

        Args:
            jets: any source that `read_jets` accepts.
            label: the class, as a name or an index, for all jets or for each.
            joint: whether to add log p(mass, multiplicity, pT fraction | pT, eta, class). A likelihood ratio between
                classes or models needs this term.

        Returns:
            float32 `(n_jets,)`.

        Raises:
            FlowmorphError: if the jets lack the types or the pT that the model needs, or are outside its ranges.
        """
        from flowmorph.jets.data.reader import read_jets
        from flowmorph.jets.generate.likelihood import compute_log_likelihood

        return compute_log_likelihood(self.model, read_jets(jets), label, joint=joint, device=self.device)

    def __repr__(self) -> str:
        return f"<JetGenerator of {self.model!r}>"

    def _make_sampler(self, seed: int, *, allow_empty: bool = False) -> JetSampler:
        return JetSampler(self.model, require_nonnegative_integer(seed, "the seed"), allow_empty=allow_empty)

    def _get_schedule(self, device: Device) -> tuple[int, int]:
        """Return the number of jets in a block, and the number of threads."""
        header = self.model.header
        block_size = JETS_PER_BLOCK
        if header.is_sequential and header.particles > 64:
            block_size *= 2  # so that sorting finds enough jets of similar multiplicity to fill a vector
        engine = get_engine(self.model, device)
        return device.schedule(
            engine, rows=block_size, row_bytes=BYTES_PER_SLOT * header.particles, threads=self.threads
        )

    def _get_batch_size(self, device: Device) -> int:
        """Return the number of jets to stream at a time, as an equal number of blocks for each thread."""
        block_size, thread_count = self._get_schedule(device)
        blocks_per_thread = max(SLOTS_PER_BATCH // (self.model.header.particles * block_size * thread_count), 1)
        return block_size * thread_count * blocks_per_thread

    def _generate_padded(self, sampler: JetSampler, request: JetRequest) -> Array:
        particles = self._run_sampler(sampler, request).particles
        particles[..., MASK] = particles[..., PT] > 0  # replaces the type index
        return particles

    def _run_sampler(self, sampler: JetSampler, request: JetRequest) -> SampledJets:
        return run_on_device(
            self.device, lambda device: sampler.sample_jets(request, device, *self._get_schedule(device))
        )


def _make_request(rows: slice, start: int, columns: Mapping[str, Array]) -> JetRequest:
    """Return the request for the jets with the indices `start + rows`. A jet's key is the hash of its index."""
    jet_indices = require_nonnegative_integer(start, "start") + np.arange(rows.start, rows.stop)
    keys = compute_row_keys([jet_indices], [], len(jet_indices))
    return JetRequest(keys, jet_indices, {name: column[rows] for name, column in columns.items()})
