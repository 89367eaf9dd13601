"""The datasets of a job, with the slots of those that a reader or a command makes."""

import logging
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

from slotrec.config import Dataset, Job, Periods
from slotrec.core import DataError, DenseSlot
from slotrec.core.remote import AnyPath, as_path, is_dir
from slotrec.core.wording import listing, quote
from slotrec.data import DataFile, list_files
from slotrec.data.converted import bad_sample, texts_of
from slotrec.data.records import first_part
from slotrec.data.samples import Converter, Outputs, Samples, output_names, outputs_of

log = logging.getLogger("slotrec")

_FIRST_LOOK = 1 << 16  # bytes


@dataclass(frozen=True)
class Feed:
    """`outputs` are the slots of `dataset` that a converter's outputs, or a record's nameless fields, fill in order.

    inferred: nobody declared them, so their names mean little and their positions bind.
    """

    dataset: Dataset
    converter: Converter | None = None
    outputs: tuple[str, ...] = ()
    inferred: bool = False
    _files: list[DataFile] = field(default_factory=list, compare=False)

    def files(self, job: Job) -> Sequence[DataFile]:
        return list(self._files) or files_of(job, self.dataset)

    def keep(self, files: Sequence[DataFile]) -> Sequence[DataFile]:
        """So that a table's are looked at only once."""
        self._files[:] = files
        return files

    def places(self, job: Job) -> dict[str, str]:
        return {key: job.places.of("dataset", self.dataset.name, key) for key in Dataset.model_fields}


class Feeds:
    """Each dataset's converter is started once, when it is first needed, and lives until `close`."""

    def __init__(self, job: Job, converter_of: Callable[[Dataset], Converter | None] = lambda _: None) -> None:
        self._job, self._converter_of = job, converter_of
        self._converters: dict[str, Converter | None] = {}
        self._feeds: dict[str, Feed] = {}

    def __getitem__(self, name: str) -> Feed:
        if name not in self._feeds:
            self._feeds[name] = self._resolve(self._job.config.dataset[name])
        return self._feeds[name]

    def converter(self, name: str) -> Converter | None:
        if name not in self._converters:
            self._converters[name] = self._start(self._job.config.dataset[name])
        return self._converters[name]

    def close(self) -> None:
        for converter in filter(None, self._converters.values()):
            converter.close()

    def samples(self, name: str, few: bool = False) -> Generator[Samples]:
        """A converter's samples as it gives them, in file order and bound to nothing. With `few`, in small runs."""
        dataset, converter = self._job.config.dataset[name], self.converter(name)
        assert converter is not None
        files, seed, rows, bad = files_of(self._job, dataset), (self._job.config.seed, 0), 0, 0
        declared = output_names(_declared_outputs(dataset)) or None
        converter.begin()
        if converter.whole:
            stream = ((None, samples) for samples in converter.stream(files, seed))
        else:
            texts = enumerate(texts_of(files, _FIRST_LOOK if few else converter.split_bytes))
            stream = ((t, converter.convert(t, (*seed, n, 0), declared, dataset.max_bad_rows)) for n, t in texts)  # type: ignore[misc]
        with closing(stream):
            for text, samples in stream:
                if (bad := bad + len(samples.refused)) > dataset.max_bad_rows:
                    origin, problem = samples.refused[len(samples.refused) - (bad - dataset.max_bad_rows)]
                    raise DataError(bad_sample(text, origin, problem).describe() if text else problem)
                rows += len(samples)
                if declared and len(declared) == len(samples.columns):
                    named = [replace(column, name=own) for column, own in zip(samples.columns, declared, strict=True)]
                    samples = replace(samples, columns=named)
                yield samples
        if not rows:
            place = self._job.places.of("dataset", name)
            raise DataError(
                f"{place}: {converter.name} gives no sample for dataset {quote(name)}. Check it, and data_path."
            )

    def _start(self, dataset: Dataset) -> Converter | None:
        if dataset.log:
            return _of_log(self._job, dataset)
        if dataset.format != "recordio":
            return self._converter_of(dataset)
        for key in ("data_converter", "pipe_command"):
            if getattr(dataset, key):
                log.info("%s: %s is not used for RecordIO.", self._job.places.of("dataset", dataset.name, key), key)
        return None

    def _resolve(self, dataset: Dataset) -> Feed:
        if dataset.features:
            return Feed(dataset)
        converter, declared = self.converter(dataset.name), _declared_outputs(dataset)
        if converter:
            declared = declared or converter.outputs
            dataset = dataset.model_copy(update={"label": dataset.label or converter.labels or None})
            return _feed(dataset, converter, declared or self._infer(dataset), not (declared or converter.named))
        files = files_of(self._job, dataset)
        if dataset.format != "recordio" and not any(file.holds_records for file in files):
            if dataset.outputs:
                problem = "outputs names what a reader, a command or RecordIO gives. For slot text, use sparse_slots."
                raise self._job.places.error(("dataset", dataset.name, "outputs"), problem)
            return Feed(dataset, None, output_names(declared))
        dataset = dataset.model_copy(update={"format": "recordio"})
        if declared:
            return _feed(dataset, None, declared, inferred=False)
        self._need_files(dataset)
        if (first := first_part(files)) is None:
            place = self._job.places.of("dataset", dataset.name, "data_path")
            raise DataError(f"{place}: dataset {quote(dataset.name)} has no rows: nothing is in {listing(files)}.")
        return _feed(dataset, None, _told(dataset, first.outputs), inferred=not first.named)

    def _need_files(self, dataset: Dataset) -> None:
        if not files_of(self._job, dataset):
            problem = f"no period has data yet, from which to tell the slots of dataset {quote(dataset.name)}."
            raise self._job.places.error(("dataset", dataset.name), f"{problem} Declare its outputs.")

    def _infer(self, dataset: Dataset) -> Outputs:
        self._need_files(dataset)
        with closing(self.samples(dataset.name, few=True)) as stream:
            first = next(filter(len, stream))
        return _told(dataset, outputs_of(first.columns))


def _of_log(job: Job, dataset: Dataset) -> Converter:
    from slotrec.data.logs import SequenceRows, TextRows

    if not (keys := dataset.interactions or dataset.sessions):
        return TextRows(dataset, files_of(job, dataset))
    place = job.places.of(
        "dataset", dataset.name, "interactions" if dataset.interactions else "sessions", "earlier_path"
    )
    return SequenceRows(
        dataset, _decoded(list_files([keys.earlier_path], place, job.folder), dataset) if keys.earlier_path else []
    )


def _decoded(files: list[DataFile], dataset: Dataset) -> list[DataFile]:
    if not (dataset.encoding and (dataset.sessions or dataset.text)):
        return files
    from slotrec.data.sheets.splits import in_encoding

    return [in_encoding(file, dataset.encoding) for file in files]


def _told(dataset: Dataset, outputs: Outputs) -> Outputs:
    shown = (output if isinstance(output, str) else f"{output.name}:{output.width}" for output in outputs)
    log.info("dataset %s: the outputs are %s.", quote(dataset.name), listing(shown))
    return outputs


def _feed(dataset: Dataset, converter: Converter | None, outputs: Outputs, inferred: bool) -> Feed:
    slots = {
        "sparse_slots": tuple(output for output in outputs if isinstance(output, str)),
        "dense_slots": tuple(output for output in outputs if isinstance(output, DenseSlot)),
    }
    return Feed(dataset.model_copy(update=slots), converter, output_names(outputs), inferred)


def _declared_outputs(dataset: Dataset) -> Outputs:
    return dataset.outputs or (*dataset.dense_slots, *dataset.sparse_slots)


def files_of(job: Job, dataset: Dataset) -> list[DataFile]:
    """For a dataset that is read period by period, those of its first day that has any."""
    place = job.places.of("dataset", dataset.name, "data_path")
    if not (periods := periods_of(job, dataset)):
        return _decoded(list_files(dataset.data_path, place, job.folder), dataset)
    days: list[AnyPath] = [*period_root(job, dataset).glob("[0-9]" * 8)]
    days.sort(key=str)
    return next(filter(None, (period_files(day, periods, place) for day in days)), [])


def periods_of(job: Job, dataset: Dataset) -> Periods | None:
    users = (r for r in job.runners if any(phase.dataset_name == dataset.name for phase in job.phases_of(r)))
    return next((runner.periods for runner in users if runner.periods), None)


def period_files(folder: AnyPath, periods: Periods, place: str) -> list[DataFile]:
    """Those below a dated folder that hold data."""
    found = list_files([str(folder)], place, may_be_empty=True)
    return [file for file in found if file.size and file.path.name != periods.done_file]


def period_root(job: Job, dataset: Dataset) -> AnyPath:
    options = [as_path(dataset.data_path[0]), job.folder / dataset.data_path[0]]
    if len(dataset.data_path) > 1 or not (root := next(filter(is_dir, options), None)):
        problem = "with periods, data_path is the one folder that holds a folder for each day. Name one that exists."
        raise job.places.error(("dataset", dataset.name, "data_path"), problem)
    return root
