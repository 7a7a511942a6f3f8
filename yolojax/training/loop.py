"""The training loop: one user of the public pieces."""

import csv
import dataclasses
import hashlib
import io
import itertools
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils

from yolojax.data import Batch, Dataset, steps_per_epoch, training_batches
from yolojax.evaluation import evaluate
from yolojax.files import holds_work, write_atomically
from yolojax.models import Detector, save
from yolojax.models.saving import describe
from yolojax.training.checkpoint import Record, read_record, read_state, write_checkpoint
from yolojax.training.devices import DataParallel, local_copy
from yolojax.training.settings import TrainingSettings
from yolojax.training.splits import Splits, load_splits
from yolojax.training.step import TrainingState, make_optimiser, make_step

METRICS_FILE = "metrics.csv"


class Listener:
    """Override what you want to hear of a run."""

    def note(self, text: str) -> None: ...

    def step(self, done: int, total: int, loss: float) -> None: ...

    def epoch(self, history: list[dict[str, float]]) -> None: ...


def train(
    detector: Detector,
    data: Splits | str | os.PathLike[str],
    out: str | os.PathLike[str],
    settings: TrainingSettings | None = None,
    *,
    resume: bool = False,
    listener: Listener | None = None,
) -> list[dict[str, float]]:
    """Trains `detector` in place, and gives a row of losses and validation scores for each epoch.

    `out` gets the model of the best epoch by validation AP, a checkpoint and metrics.csv. The detector
    ends with the last epoch's weights, in inference mode. For other classes it gets new heads first.

    With `resume`, the run in `out` goes on exactly as if it had never stopped.
    """
    out, settings, listener = Path(out), settings or TrainingSettings(), listener or Listener()
    earlier = _earlier_run(out, resume)
    data = data if isinstance(data, Splits) else load_splits(data)
    for note in filter(None, (data.note, _adopt_classes(detector, data.train.names, settings.seed))):
        listener.note(note)

    parallel, steps = DataParallel(settings.batch_size), steps_per_epoch(len(data.train), settings.batch_size)
    optimiser = make_optimiser(detector, settings, steps * settings.epochs)
    state = TrainingState.of(detector, optimiser)
    record = Record(settings, describe(detector) | {"dataset": _digest(data.train)}, [])
    if earlier:
        _check_same_run(out, earlier, record)
        state, record = read_state(out, state), record._replace(history=earlier.history)
        listener.note(f"Resuming after epoch {len(record.history)}.")
    # No process may write while another still reads.
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("opened")
    _write(out, state, record)

    detector.train()
    step = make_step(detector, optimiser, settings)
    detector.eval()
    nnx.update(detector, state.params, state.statistics)
    state, history = parallel.replicated(state), record.history
    batches = training_batches(
        *(data.train, detector.size),
        batch_size=settings.batch_size,
        epochs=settings.epochs,
        seed=settings.seed,
        resize=detector.spec.resize,
        start_step=len(history) * steps,
        augmentation=settings.augmentation,
        shard=(jax.process_index(), jax.process_count()),
        threads=max(1, (os.cpu_count() or 1) // 2),
    )
    stream: Iterator[Batch] = iter(batches)

    for epoch in range(len(history), settings.epochs):
        started, losses = time.perf_counter(), []
        for done, batch in enumerate(itertools.islice(stream, steps), start=epoch * steps):
            state, latest = step(state, parallel.sharded(batch))
            if losses:  # reading the step before keeps the device busy meanwhile
                listener.step(done, steps * settings.epochs, _finite(losses[-1], done))
            losses.append(latest)
        listener.step(done + 1, steps * settings.epochs, _finite(losses[-1], done + 1))

        local = local_copy(state)
        if not all(np.isfinite(array).all() for array in jax.tree.leaves(local.params)):
            _finite({"loss": math.nan}, done + 1)
        nnx.update(detector, local.params, local.statistics)
        scores = evaluate(detector, data.val)
        means = {name: float(np.mean([float(each[name]) for each in losses])) for name in losses[0]}
        row = {"ap": scores.ap, "ap50": scores.ap50, "overflowed": scores.overflowed}
        history.append({"epoch": epoch + 1, **means, **row, "seconds": time.perf_counter() - started})
        # The model goes first: a run killed in between repeats this epoch, and saves the same.
        if jax.process_index() == 0 and scores.ap >= max(each["ap"] for each in history):
            save(detector, out, overwrite=True)
        _write(out, local, record)
        listener.epoch(history)
        batches.left_out.update(scores.left_out)

    if batches.left_out:
        listener.note(
            "\n".join([f"Left out {len(batches.left_out)} unreadable images:", *batches.left_out.values()])
        )
    return history


def _earlier_run(out: Path, resume: bool) -> Record | None:
    record = read_record(out) if holds_work(out) else None
    if holds_work(out) and not (record and resume):
        advice = "Resume its run with --resume, or choose" if record else "It holds no run to resume. Choose"
        raise FileExistsError(f"{out} is not empty. {advice} another folder.")
    return record


def _check_same_run(out: Path, earlier: Record, now: Record) -> None:
    """A run may change its length and its learning rate, the cure for a NaN, and nothing else."""
    before, after = (dataclasses.asdict(each.settings) | each.subject for each in (earlier, now))
    for name in before:
        if name not in ("epochs", "learning_rate") and before[name] != after[name]:
            values = "" if isinstance(before[name], dict | list) else f": {before[name]}, not {after[name]}"
            raise ValueError(f"The run in {out} cannot be resumed, since it has another {name}{values}.")
    if now.settings.epochs < len(earlier.history):
        raise ValueError(
            f"epochs is {now.settings.epochs}, but the run in {out} has done {len(earlier.history)}."
        )


def _adopt_classes(detector: Detector, names: tuple[str, ...], seed: int) -> str | None:
    if len(names) == len(detector.names):
        # Numbers stand for any names, and COCO's are spelt in several ways.
        agreeing = [
            ours in (theirs, str(label))
            for label, (ours, theirs) in enumerate(zip(detector.names, names, strict=True))
        ]
        if np.mean(agreeing) > 0.75:
            detector.names = names
            return None
    detector.renew_heads(names, rngs=nnx.Rngs(seed))
    return f"The backbone is kept, with new heads for the dataset's {len(names)} classes."


def _digest(dataset: Dataset) -> str:
    digest = hashlib.sha256()
    for record in dataset.records:
        digest.update(os.fsencode(record.path.name) + record.boxes.tobytes() + record.labels.tobytes())
    return f"{len(dataset)} images ({digest.hexdigest()[:8]})"


def _finite(losses: dict[str, Any], step: int) -> float:
    if not math.isfinite(loss := float(losses["loss"])):
        raise FloatingPointError(
            f"The loss or the weights became {loss} at step {step}, most often from too high a learning rate. "
            "The checkpoint of the last finished epoch is intact: resume it with a lower one."
        )
    return loss


def _write(out: Path, state: TrainingState, record: Record) -> None:
    if jax.process_index() != 0:
        return
    out.mkdir(parents=True, exist_ok=True)
    write_checkpoint(out, state, record)
    if record.history:
        table = csv.DictWriter(text := io.StringIO(), list(record.history[0]), lineterminator="\n")
        table.writeheader()
        table.writerows(record.history)
        write_atomically(out / METRICS_FILE, text.getvalue().encode())
