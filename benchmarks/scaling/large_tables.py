"""Time and peak memory for reading a pan-cancer MAF and expression matrix.

At --size 1 the generated files are as large as TCGA's: 3.6 million calls of 114 columns, gzipped, and 20,531 genes by
11,069 samples. Each is read at a tenth of --size and at --size, in a process of its own. Up to size 0.1, which is
TCGA's largest cohort, pandas.read_csv is measured beside it.
"""

import argparse
import gzip
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

GENES, SAMPLES, CALLS, MAF_COLUMNS = 20_531, 11_069, 3_600_963, 114
MAX_BASELINE_SIZE = 0.1
CLASSES = ["Missense_Mutation", "Silent", "Nonsense_Mutation", "Intron", "Frame_Shift_Del", "3'UTR"]


def build_barcode(index):
    return f"TCGA-{index % 97:02}-{index // 97:04}-{'11' if index % 15 == 14 else '01'}A-11R-A29S-07"


def write_expression(path, size, rng):
    samples = round(SAMPLES * size)
    values = [f"{value:.4f}" for value in rng.lognormal(4.7, 1.5, 2 * samples + 1000)]
    with path.open("w") as file:
        file.write("\t".join(f'"{name}"' for name in ["gene_id", *map(build_barcode, range(samples))]) + "\n")
        for gene, start in enumerate(rng.integers(len(values) - samples, size=GENES)):
            file.write(f'"GENE{gene}|{gene}"\t' + "\t".join(values[start : start + samples]) + "\n")


def write_maf(path, size, rng):
    calls, samples = round(CALLS * size), round(10_295 * size)
    words = [f"{word:x}{'_text' * (word % 3)}" for word in rng.integers(1 << 16, size=300)] + ["."] * 200
    annotations = ["\t".join(rng.choice(words, MAF_COLUMNS - 4)) for _ in range(2000)]
    others = [f"column_{index}" for index in range(MAF_COLUMNS - 4)]
    header = ["Hugo_Symbol", "Variant_Classification", "Tumor_Sample_Barcode", *others, "FILTER"]
    with gzip.open(path, "wt", compresslevel=1) as file:
        file.write("\t".join(header) + "\n")
        for sample in range(samples):
            indices = rng.integers([GENES, len(CLASSES), len(annotations)], size=(calls // samples, 3)).tolist()
            name = build_barcode(sample)
            file.write("".join(f"GENE{g}\t{CLASSES[c]}\t{name}\t{annotations[a]}\tPASS\n" for g, c, a in indices))


def measure_read(reader, path):
    """Read the table in this process, and print the CPU seconds, the peak memory and the table's shape."""
    if reader == "pandas":
        import pandas as pd

        started = time.process_time()
        shape = pd.read_csv(path, sep="\t").shape
    else:
        from histoatlas_assets.study.settings.tables import TableSettings
        from histoatlas_assets.study.tables import StudyTables

        tables = StudyTables(path.parent, TableSettings.model_validate({reader: path.name}))
        tables.get_fingerprint_inputs(reader)
        started = time.process_time()
        shape = getattr(tables, f"load_{reader}")().values.shape
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps([time.process_time() - started, peak_bytes / 1e9, shape]))


def measure_in_subprocess(reader, path):
    command = [sys.executable, __file__, "--measure", reader, str(path)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def compare_sizes(largest):
    for kind, name, write_table in (
        ("expression", "genes.tsv", write_expression),
        ("mutations", "calls.maf.gz", write_maf),
    ):
        measurements = []
        for size in (largest / 10, largest):
            with tempfile.TemporaryDirectory() as directory:
                write_table(path := Path(directory) / name, size, np.random.default_rng(0))
                seconds, peak_gb, shape = measure_in_subprocess(kind, path)
                cached_seconds, _, _ = measure_in_subprocess(kind, path)
                line = f"{kind}, size {size:g}, {path.stat().st_size / 1e6:,.0f} MB, {shape[0]:,} x {shape[1]:,}: "
                line += f"{seconds:.1f} CPU s, peak {peak_gb:.2f} GB; from the cache {cached_seconds:.2f} s"
                if size <= MAX_BASELINE_SIZE:
                    line += "; pandas.read_csv alone {:.1f} s, {:.2f} GB".format(*measure_in_subprocess("pandas", path))
                print(line, flush=True)
                measurements.append(np.array([seconds, peak_gb]))
        print(
            "  ten times the size: {:.1f} times the time, {:.1f} times the memory".format(
                *measurements[1] / measurements[0]
            )
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=float, default=0.1, help="as a fraction of TCGA's files")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure_read(options.measure[0], Path(options.measure[1]))
    else:
        compare_sizes(options.size)
