"""`keras-capsules train`."""

import argparse
import contextlib
import json
import sys
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from keras_capsules import datasets, distribute
from keras_capsules._common.backend import NO_TENSORFLOW, device_kind, has_tensorflow
from keras_capsules._common.data_parallel import with_steps_awaited
from keras_capsules._common.files import WriteError
from keras_capsules._common.text import printable
from keras_capsules._common.types import Strategy
from keras_capsules.cli import _data, _recipe
from keras_capsules.cli._memory_check import check_step_fits
from keras_capsules.cli._results import write_results
from keras_capsules.cli._run_folder import BACKUP_FOLDER, run_folder
from keras_capsules.datasets._pipeline.augment import checked_changes
from keras_capsules.distribute._batches import endless_batches, steps_per_epoch
from keras_capsules.distribute._workers import (
    by_chief,
    data_parallel,
    from_all_workers,
    naming_lost_workers,
    worker_names,
)

_CLASSES_SHOWN = 12


def train(arguments: argparse.Namespace) -> None:
    recipe = _recipe.recipe_for(arguments.recipe, arguments.model)
    if arguments.decoder and arguments.model == _recipe.WITHOUT_CAPSULES:
        raise ValueError(f"--model {arguments.model} has no capsules to decode. Drop --decoder.")
    strategy = distribute.get_strategy(arguments.strategy)
    data = datasets.load(
        arguments.data,
        image_size=arguments.image_size,
        validation_split=arguments.validation_split,
        seed=arguments.seed,
    )
    settings = _settings(strategy, recipe, data, arguments)
    with naming_lost_workers(strategy), _saying_how_to_resume(), contextlib.ExitStack() as stack:
        checksum = zlib.crc32(json.dumps(settings).encode())
        if len(set(from_all_workers(strategy, checksum))) > 1:
            raise ValueError(f"All workers need the same data and flags. This one has {settings}.")
        model = _compiled_model(strategy, recipe, data, settings)

        claim = run_folder(arguments.out, settings, overwrite=arguments.overwrite)
        folder = Path(by_chief(strategy, lambda: str(stack.enter_context(claim))))
        # Each set of settings gets its own subfolder, since the chief cannot delete another run's
        # backup from a worker's disk.
        backup = distribute.Backup(folder / BACKUP_FOLDER / f"{checksum:08x}")
        _announce(strategy, model, data, settings)
        _fit(strategy, model, data, settings, backup)

        facts = {
            "data": data.name,
            **settings,
            "backend": keras.backend.backend(),
            "replicas": strategy.num_replicas_in_sync,
            "class_names": data.class_names,
            "weights": model.count_params(),
            "train_seconds": round(backup.seconds, 1),
            "history": backup.history,
        }
        model = distribute.local_copy(model)
        steps = settings["epochs"] * settings["steps_per_epoch"]
        per_replica = settings["batch_size"] // strategy.num_replicas_in_sync
        _recipe.update_batch_statistics(model, data.x_train, steps, per_replica)
        by_chief(strategy, lambda: write_results(model, data, folder, facts))
        backup.delete()


@contextlib.contextmanager
def _saying_how_to_resume() -> Iterator[None]:
    try:
        yield
    except WriteError as error:
        raise WriteError(
            f"{error} Then repeat this command: it goes on from the last epoch that was saved."
        ) from error


def _settings(
    strategy: Strategy,
    recipe: _recipe.Recipe,
    data: datasets.Dataset,
    arguments: argparse.Namespace,
) -> dict[str, Any]:
    """Returns every setting that affects the result. A run resumes only if none has changed."""
    count, batch_size = len(data.x_train), arguments.batch_size or recipe.batch_size
    # `--augment` without values gives an empty list, which selects the default changes.
    augment = recipe.augment if arguments.augment is None else arguments.augment
    augment = True if augment == [] else augment
    return {
        "data_checksum": _data.checksum(data),
        "image_shape": list(data.input_shape),
        "validation_split": arguments.validation_split,
        "model": arguments.model,
        "recipe": arguments.recipe,
        "decoder": recipe.decoder if arguments.decoder is None else arguments.decoder,
        "augment": list(checked_changes(augment, data.x_train.shape)),
        "balance": arguments.balance,
        "epochs": arguments.epochs or recipe.epochs(count),
        "batch_size": batch_size,
        "steps_per_epoch": steps_per_epoch(strategy, batch_size, count),
        "precision": arguments.precision,
        "seed": arguments.seed,
    }


def _compiled_model(
    strategy: Strategy, recipe: _recipe.Recipe, data: datasets.Dataset, settings: dict[str, Any]
) -> keras.Model:
    name, steps = settings["model"], settings["epochs"] * settings["steps_per_epoch"]
    per_replica = min(settings["batch_size"], len(data.x_train)) // strategy.num_replicas_in_sync
    keras.utils.set_random_seed(settings["seed"])
    keras.config.set_dtype_policy(settings["precision"])
    with strategy.scope():
        try:
            model = _recipe.new_model(recipe, name, data, settings["decoder"])
        except ValueError as error:
            raise ValueError(
                f"--model {name} cannot take the images of --data {data.name}: {error} "
                "--image-size changes their size."
            ) from error
        check_step_fits(model, name, per_replica)
        loss = "sparse_categorical_crossentropy" if name == _recipe.WITHOUT_CAPSULES else None
        model.compile(recipe.optimizer(steps), loss, metrics=["accuracy"])
    return model


def _announce(
    strategy: Strategy, model: keras.Model, data: datasets.Dataset, settings: dict[str, Any]
) -> None:
    replicas, workers = strategy.num_replicas_in_sync, len(worker_names(strategy))
    kind = device_kind().upper()
    devices = f"{replicas} {kind} replicas" if replicas > 1 else f"the {kind}"
    print(
        f"Training {settings['model']} ({model.count_params():,} weights) on "
        f"{printable(data.name)}: {len(data.x_train):,} images of "
        f"{'x'.join(map(str, data.input_shape))} in {data.num_classes} classes, with "
        f"{keras.backend.backend()} on {devices}{f' in {workers} processes' * (workers > 1)}"
    )
    more = ", ..." if data.num_classes > _CLASSES_SHOWN else ""
    print(printable(f"Classes: {', '.join(data.class_names[:_CLASSES_SHOWN])}{more}"), flush=True)
    if not has_tensorflow():
        warnings.warn(f"This run will end with a .keras file alone. {NO_TENSORFLOW}", stacklevel=1)


def _fit(
    strategy: Strategy,
    model: keras.Model,
    data: datasets.Dataset,
    settings: dict[str, Any],
    backup: distribute.Backup,
) -> None:
    done = backup.restore(model)
    if done:
        print(f"Resuming after epoch {done} of {settings['epochs']}")
    if done == settings["epochs"]:
        return
    order = {name: settings[name] for name in ("batch_size", "seed", "augment", "balance")}
    validation = None
    if data.x_val is not None:
        validation = distribute.batches(
            strategy, data.x_val, data.y_val, batch_size=settings["batch_size"], training=False
        )
    model.fit(
        endless_batches(strategy, data.x_train, data.y_train, first_epoch=done, **order),
        validation_data=validation,
        initial_epoch=done,
        epochs=settings["epochs"],
        steps_per_epoch=settings["steps_per_epoch"],
        shuffle=False,
        callbacks=with_steps_awaited([backup], data_parallel(strategy)),
        # A log file gets one line an epoch in place of the moving bar.
        verbose=1 if sys.stdout.isatty() else 2,
    )
