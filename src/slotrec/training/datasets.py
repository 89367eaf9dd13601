"""From a dataset's entry in the config to a source of batches that fit a network."""

import logging
import re
from dataclasses import replace
from typing import Any

from slotrec.config import Dataset, Job
from slotrec.core import Schema
from slotrec.core.wording import listing, quote, suggest
from slotrec.data import IdRule, Layout, Source
from slotrec.models import Model
from slotrec.models.base import Labels
from slotrec.training.blueprint import Blueprint
from slotrec.training.feeds import Feed, files_of

log = logging.getLogger("slotrec")

_LIBFM_NAME = re.compile(r"\.(libfm|libsvm|svm)(\.|$)", re.IGNORECASE)


def is_libfm(job: Job, dataset: Dataset) -> bool:
    key, declared = ("dataset", dataset.name), bool(dataset.sparse_slots or dataset.dense_slots)
    if dataset.format in ("libfm", "libsvm"):
        if declared:
            raise job.places.error((*key, "format"), f"{dataset.format} lines have no slots. Remove the slot keys.")
        return True
    if declared:
        return False
    if dataset.format is None and all(_LIBFM_NAME.search(file.path.name) for file in files_of(job, dataset)):
        return True
    problem = f"dataset {quote(dataset.name)} declares no slots."
    raise job.places.error(key, f'{problem}\nAdd sparse_slots, as in "click user item", or set format: libfm.')


def declared_schema(job: Job, dataset: Dataset, kind: Labels) -> Schema:
    if is_libfm(job, dataset):
        return Schema(("features",), (), ("label",))
    key = ("dataset", dataset.name)
    names = [*dataset.sparse_slots, *(slot.name for slot in dataset.dense_slots)]
    if len(set(names)) < len(names):
        twice = next(name for i, name in enumerate(names) if name in names[:i])
        raise job.places.error((*key, "sparse_slots"), f"slot {quote(twice)} is declared twice. Remove one.")
    labels = _labels(job, dataset, names) if dataset.label or kind != "none" else ()
    if any(slot.name in labels and slot.width != 1 for slot in dataset.dense_slots):
        raise job.places.error((*key, "label"), "a label has one value a row. Declare it with a width of 1.")
    sparse = tuple(name for name in dataset.sparse_slots if name not in labels)
    return Schema(sparse, tuple(slot for slot in dataset.dense_slots if slot.name not in labels), labels)


def _labels(job: Job, dataset: Dataset, names: list[str]) -> tuple[str, ...]:
    key = ("dataset", dataset.name, "label")
    if dataset.label:
        labels = tuple(dict.fromkeys(" ".join(dataset.label).split()))
        for label in labels or ("",):
            if label not in names:
                raise job.places.error(
                    key, f"the label {quote(label)} is not a declared slot.\n{suggest(label, names)}"
                )
        return labels
    if "label" in names:
        return ("label",)
    if not dataset.sparse_slots:
        raise job.places.error(key, f"dataset {quote(dataset.name)} has no label. Put it first in sparse_slots.")
    if "click" in names[1:]:
        notice = '%s: the label is the first sparse slot, %s, and "click" is an input. Set label to say which is meant.'
        log.warning(notice, job.places.of("dataset", dataset.name, "sparse_slots"), quote(names[0]))
    return (names[0],)


def open_source(job: Job, feed: Feed, blueprint: Blueprint, model: Model) -> Source:
    """The dataset, read with the network's slots in the network's order."""
    feed = _by_position(job, feed, blueprint) if feed.inferred else feed
    dataset, places = feed.dataset, _places(job, feed.dataset)
    for key in ("padding", "hash_ids"):
        if key in dataset.model_fields_set and getattr(dataset, key) != (trained := getattr(blueprint, key)):
            log.warning("%s: the model was trained with %s: %s, which is used instead.", places[key], key, trained)
    rules = _id_rules(model, blueprint.schema)
    schema = _fitted_schema(job, dataset, blueprint)
    return _source(job, feed, schema, model.labels, padding=blueprint.padding, rules=rules, hash_ids=blueprint.hash_ids)


def open_without_model(job: Job, feed: Feed, labels: Labels = "none") -> Source:
    """The dataset as it is declared."""
    return _source(job, feed, declared_schema(job, feed.dataset, labels), labels, padding=feed.dataset.padding)


def _source(job: Job, feed: Feed, schema: Schema, labels: Labels, **more: Any) -> Source:
    dataset = feed.dataset
    layout = Layout(
        schema=schema,
        format="recordio" if dataset.format == "recordio" else "libfm" if is_libfm(job, dataset) else "slot",
        real_labels=frozenset(slot.name for slot in dataset.dense_slots),
        binary=labels == "binary",
        outputs=feed.outputs,
        places=_places(job, dataset),
        **more,
    )
    return Source(
        dataset.name,
        files_of(job, dataset),
        layout,
        batch_size=dataset.batch_size,
        max_bad_rows=dataset.max_bad_rows,
        cache=dataset.cache,
        converter=feed.converter,
    )


def _places(job: Job, dataset: Dataset) -> dict[str, str]:
    return {key: job.places.of("dataset", dataset.name, key) for key in Dataset.model_fields}


def _by_position(job: Job, feed: Feed, blueprint: Blueprint) -> Feed:
    """Outputs that nobody declared take the network's names, each kind in order, unless they have them already."""
    dataset, wanted = feed.dataset, blueprint.schema
    own = declared_schema(job, dataset, blueprint.choice.model.labels)
    kinds = [[*schema.sparse] for schema in (own, wanted)], [[slot.name for slot in s.dense] for s in (own, wanted)]
    if all(set(theirs) <= set(ours) for ours, theirs in kinds) or any(len(a) != len(b) for a, b in kinds):
        return feed
    names = {label: label for label in own.labels} | dict(zip(own.labels, wanted.labels, strict=False))
    for ours, theirs in kinds:
        names |= dict(zip(ours, theirs, strict=True))
    renamed = {
        "sparse_slots": tuple(names[name] for name in dataset.sparse_slots),
        "dense_slots": tuple(replace(slot, name=names[slot.name]) for slot in dataset.dense_slots),
        "label": tuple(names[name] for name in own.labels) or None,
    }
    return replace(feed, dataset=dataset.model_copy(update=renamed), outputs=tuple(names[n] for n in feed.outputs))


def _fitted_schema(job: Job, dataset: Dataset, blueprint: Blueprint) -> Schema:
    wanted, declared = blueprint.schema, declared_schema(job, dataset, blueprint.choice.model.labels)
    lacking = [name for name in wanted.sparse if name not in declared.sparse]
    lacking += [f"{slot.name}:{list(slot.shape)}" for slot in wanted.dense if slot not in declared.dense]
    if lacking or len(declared.labels) != len(wanted.labels):
        raise job.places.error(
            ("dataset", dataset.name, "sparse_slots"),
            f"the model was trained with {listing(lacking or wanted.labels)}, which dataset {quote(dataset.name)} "
            "does not declare alike.\nDeclare the same slots as in training.",
        )
    return wanted if set(declared.labels) == set(wanted.labels) else replace(wanted, labels=declared.labels)


def _id_rules(model: Model, schema: Schema) -> dict[str, IdRule]:
    rules = dict.fromkeys(schema.sparse, IdRule())
    for spec in model.tables.values():
        lengths = dict.fromkeys(spec.pooled(schema)) | {read.slot: read.length for read in spec.unpooled}
        for slot in lengths.keys() & rules.keys():
            sizes = [size for size in (spec.size, rules[slot].size) if size]
            rules[slot] = IdRule(lengths[slot] or rules[slot].length, min(sizes, default=None))
    return rules
