"""`ggnet finetune`: from a checkpoint and a JSON Lines file to a tuned model, in a run that can be resumed."""

import argparse
import hashlib
import json
import math
import re
import sys
from pathlib import Path
from typing import Any

from ggnet import optimizers
from ggnet.base import checks, files, seeds
from ggnet.callbacks.recovery import BackupAndRestore
from ggnet.errors import ArgumentError, DataError, FileFormatError
from ggnet.pretrained import llama_export
from ggnet.pretrained.importing import load
from ggnet.pretrained.kinds import LanguageModel
from ggnet.pretrained.lora import lora, save_lora
from ggnet.pretrained.text_rows import is_one_row, rows_in
from ggnet.quant.on_disk import require_new_output

#: The options that a backup must have been made with.
_DECISIVE = "model quantize rank alpha targets epochs batch_size learning_rate seed truncate".split()


def _records(path: str) -> dict[int, Any]:
    """By the number of the line."""
    records = {}
    with files.explained(path, "read"):
        try:
            lines = Path(path).read_text("utf-8-sig").split("\n")
        except UnicodeError:
            raise FileFormatError(f"{path} is not UTF-8 text. Save it as that.") from None
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                records[number] = json.loads(line)
        except (ValueError, RecursionError) as error:
            why = getattr(error, "msg", error)
            raise FileFormatError(
                f"Line {number} of {path} is not JSON: {why}. Each line must be one whole example."
            ) from None
        # Together, such lines would read as one chat, or as one row of ids.
        if number in records and is_one_row([records[number]]):
            raise DataError(f'In line {number} of {path}: an example is an object such as {{"messages": [...]}}.')
    if not records:
        raise DataError(f"{path} has no examples.")
    return records


def _labels(records: dict[int, Any], path: str) -> list[str]:
    found = {
        number: next((x for key, x in record.items() if key.strip().lower() == "label"), None)
        for number, record in records.items()
        if isinstance(record, dict) and "text" in (key.strip().lower() for key in record)
    }
    if all(label is None for label in found.values()):
        return []
    for number in records:
        if not isinstance(found.get(number), str | int) or found[number] == "":
            raise DataError(
                f'Line {number} of {path} needs a "label" that is a name or a whole number, as others have.'
            )
    return [str(label).strip() for label in found.values()]


def _backup(options: argparse.Namespace, records: dict[int, Any]) -> BackupAndRestore:
    """In a folder that only the same job finds."""
    job = json.dumps([[getattr(options, name) for name in _DECISIVE], list(records.values())])
    folder = f"{options.output}.{hashlib.sha256(job.encode()).hexdigest()[:8]}.backup"
    if Path(folder, "latest.gguf").exists():
        print(f"Resuming from {folder}", file=sys.stderr)
    # It stays until the result is written.
    return BackupAndRestore(folder, options.backup_steps, delete_checkpoint=False)


def _trained(options: argparse.Namespace, rows: list[Any], labels: list[str], backup: BackupAndRestore) -> Any:
    seeds.reseed(checks.checked("finetune", "--seed", options.seed, checks.natural))
    steps = math.ceil(len(rows) / checks.checked("finetune", "--batch-size", options.batch_size, checks.count))
    steps *= checks.checked("finetune", "--epochs", options.epochs, checks.count)
    rate = checks.checked("finetune", "--learning-rate", options.learning_rate, checks.positive)
    classes = sorted(set(labels), key=lambda label: (len(label) * label.isdecimal(), label)) or None
    model = load(
        options.model, head=classes, quantize=options.quantize, truncate=options.truncate, backend=options.backend
    )
    if not (classes or isinstance(model, LanguageModel)):
        raise ArgumentError(f'{options.model} is no language model, so each example needs a "text" and a "label".')
    lora(model, options.rank, options.alpha, options.targets)
    if llama_export.is_llama(model):
        llama_export.metadata_for(model, options.adapter)
    warmup = steps // 20
    schedule = optimizers.schedules.CosineDecay(
        rate * (not warmup), steps - warmup, alpha=0.1, warmup_target=rate if warmup else None, warmup_steps=warmup
    )
    model.compile(
        optimizers.AdamW(schedule, weight_decay=0.0, global_clipnorm=1.0), metrics=["accuracy"] if classes else None
    )
    model.fit(rows, labels or None, options.batch_size, options.epochs, int(not options.json), [backup])
    return model


def finetune(options: argparse.Namespace) -> dict[str, Any]:
    """The last epoch's logs, and the kind of file that it wrote."""
    require_new_output(options.output, *filter(lambda path: Path(path).is_file(), (options.model, options.data)))
    files.require_writable(options.output)
    records = _records(options.data)
    rows, backup = list(records.values()), _backup(options, records)
    try:
        rows_in(rows, "x")
        model = _trained(options, rows, _labels(records, options.data), backup)
    except DataError as error:
        where = lambda row: f"In line {list(records)[int(row[1])]} of {options.data}"  # noqa: E731
        raise DataError(re.sub(r"^In row (\d+) of `x`", where, str(error))) from None
    if is_for_llama_cpp := llama_export.is_llama(model):
        llama_export.export_gguf(model, options.output, options.type, options.adapter)
    elif options.adapter:
        save_lora(model, options.output)
    else:
        model.save(options.output, include_optimizer=False)
    backup.delete_checkpoint = True
    backup.on_train_end()
    logs = {name: float(values[-1]) for name, values in model.history.history.items()}
    return {"output": options.output, "for": "llama.cpp" if is_for_llama_cpp else "ggnet"} | logs
