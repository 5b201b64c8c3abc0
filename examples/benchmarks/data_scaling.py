"""CPU time and peak memory of reading a table as it grows, and the time to refuse what exceeds a limit."""

import argparse
import csv
import json
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import duckdb  # noqa: F401  (imported before the timing)
import openpyxl
from PIL import Image

from hf_dihcl.data.arguments import DataArguments
from hf_dihcl.data.images import load_image
from hf_dihcl.data.loading import load_training_data
from hf_dihcl.data.source_record import save_source_record
from hf_dihcl.data.tables import MAX_CELL_CHARACTERS
lazy from hf_dihcl.pipelines.arguments import ModelArguments
lazy from hf_dihcl.pipelines.defaults import TEXT
lazy from hf_dihcl.pipelines.text import prepare_text_job

lazy from .harness import ResultStore, print_table

ROW_COUNTS = (100_000, 1_000_000)
SENTENCE = "my card was not in the app so please send a new one today"
CASES = [(".csv", False), (".jsonl", False), (".xlsx", False), (".csv", True)]


def write_table(path, row_count):
    """Write texts of 12 words, in 77 classes."""
    rng, words = random.Random(0), SENTENCE.split()
    rows = ([" ".join(rng.choices(words, k=12)), f"intent {index % 77}"] for index in range(row_count))
    if path.suffix == ".xlsx":
        sheet = (workbook := openpyxl.Workbook(write_only=True)).create_sheet()
        for row in [["text", "label"], *rows]:
            sheet.append(row)
        workbook.save(path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([["text", "label"], *rows])
        else:
            file.writelines(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows)


def measure_reading(path, tokenizes):
    """Read, split and record the rows. Memory is the growth of the process's peak."""
    if tokenizes:
        prepare_job = partial(prepare_text_job, args=ModelArguments(TEXT["model_name_or_path"]))
    start_time, start_kibibytes = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    data = load_training_data(args := DataArguments(str(path)))
    data.hold_out(args, needs_validation=True)
    save_source_record(data.build_source_record(), path.parent)
    if tokenizes:
        prepare_job(data)
    kibibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - start_kibibytes
    return {"cpu_seconds": round(time.process_time() - start_time, 2), "mebibytes": round(kibibytes / 1024)}


def run_in_new_process(function, *args):
    with ProcessPoolExecutor(1) as executor:
        return executor.submit(function, *args).result()


def measure_case(path, row_count, tokenizes):
    if not path.exists():
        run_in_new_process(write_table, path, row_count)
    return run_in_new_process(measure_reading, path, tokenizes)


def measure_refusal(read):
    start_time = time.process_time()
    try:
        read()
    except ValueError:
        return {"cpu_seconds": round(time.process_time() - start_time, 4)}
    raise AssertionError(f"{read} was not refused.")


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    results, table = ResultStore("data_scaling"), []
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for suffix, tokenizes in CASES:
            table.append([suffix + ", tokenized" * tokenizes])
            for row_count in ROW_COUNTS:
                measure = partial(measure_case, directory / f"{row_count}{suffix}", row_count, tokenizes)
                run = results.get_or_measure(measure, suffix=suffix, tokenizes=tokenizes, row_count=row_count)
                table[-1].append(f"{run['cpu_seconds']:.1f} s, {run['mebibytes']:,} MiB")
        print_table(["File", *(f"{row_count:,} rows" for row_count in ROW_COUNTS)], table)
        (directory / "long.csv").write_text(f"text,label\na,b\n{'x' * (MAX_CELL_CHARACTERS + 1)},c\n")
        Image.new("1", (16_000, 16_000)).save(directory / "large.png")
        reads = {
            "cell": partial(load_training_data, DataArguments(str(directory / "long.csv"))),
            "image": partial(load_image, directory / "large.png"),
        }
        for limit, read in reads.items():
            run = results.get_or_measure(partial(measure_refusal, read), limit=limit)
            print(f"Refusing an oversized {limit}: {run['cpu_seconds']} s")


if __name__ == "__main__":
    main()
