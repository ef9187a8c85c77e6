"""Compare GSEA by phenotype permutation with gseapy's, on the same simulated matrix and the same cores.

gseapy is timed at two smaller permutation counts, and its time is extrapolated linearly to the full count.
"""

import argparse
import resource
import time

import numpy as np
from joblib import cpu_count

from histoatlas_core.statistics.enrichment.config import GseaConfig
from histoatlas_core.statistics.enrichment.gsea import run_gsea_tests
from histoatlas_core.statistics.enrichment.gsea_ranking import CenteredExpression
from histoatlas_core.statistics.inference.config import AssociationConfig


def time_call(function):
    wall = time.perf_counter()
    cpu = time.process_time()
    value = function()
    return value, np.array([time.perf_counter() - wall, time.process_time() - cpu])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patients", type=int, default=400)
    parser.add_argument("--genes", type=int, default=20_000)
    parser.add_argument("--clusters", type=int, default=5)
    parser.add_argument(
        "--cancer-types", type=int, default=1, help="with more than one, gseapy has no equivalent test and is not run"
    )
    parser.add_argument("--permutations", type=int, default=2000)
    parser.add_argument("--gseapy-permutations", type=int, default=300)
    parser.add_argument("--threads", type=int, default=cpu_count())
    arguments = parser.parse_args()

    rng = np.random.default_rng(0)
    genes = [f"G{index}" for index in range(arguments.genes)]
    annotated_genes = genes[
        : min(8000, arguments.genes)
    ]  # as in the Hallmark sets: 50 of about 150, over some 4,500 genes
    sets = {
        f"S{index}": list(rng.choice(annotated_genes, min(150, arguments.genes // 4), replace=False))
        for index in range(50)
    }
    values = rng.standard_normal((arguments.patients, arguments.genes), dtype=np.float32)
    labels = rng.integers(arguments.clusters, size=arguments.patients)
    strata = np.sort(np.arange(arguments.patients) % arguments.cancer_types)

    def run_histoatlas(clusters, permutations=arguments.permutations, rows=slice(None)):
        expression = CenteredExpression(values[rows], genes, strata[rows])
        config = GseaConfig(permutations=permutations)
        return run_gsea_tests(
            expression, sets, labels[rows], clusters, config, AssociationConfig(min_group_patients=2), arguments.threads
        )

    def print_timing(name, seconds, note=""):
        print(f"{name:28}{seconds[0]:8.1f} s {seconds[1]:8.1f} CPU s   {note}")

    run_histoatlas(range(arguments.clusters), 2, slice(50))  # compiles
    print(
        f"{arguments.patients} patients, {arguments.genes} genes, "
        f"{arguments.permutations} permutations, {arguments.threads} threads"
    )
    _, all_clusters_seconds = time_call(lambda: run_histoatlas(range(arguments.clusters)))
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print_timing(f"HistoAtlas, {arguments.clusters} clusters", all_clusters_seconds, f"peak memory {peak_gb:.2f} GB")
    if arguments.cancer_types > 1:
        return

    import gseapy
    import pandas as pd

    frame = pd.DataFrame(values.T, genes, [f"p{index}" for index in range(arguments.patients)])
    classes = list(np.where(labels == 0, "member", "rest"))

    def run_gseapy(permutations):
        analysis = gseapy.GSEA(
            frame, sets, classes, method="t_test", min_size=5, permutation_num=permutations, threads=arguments.threads
        )
        analysis.pheno_pos, analysis.pheno_neg = "member", "rest"
        analysis.run()
        return analysis.results

    table, one_cluster_seconds = time_call(lambda: run_histoatlas([0]))
    few = arguments.gseapy_permutations // 3
    many = arguments.gseapy_permutations
    _, few_seconds = time_call(lambda: run_gseapy(few))
    reference, many_seconds = time_call(lambda: run_gseapy(many))
    baseline = many_seconds + (many_seconds - few_seconds) * (arguments.permutations - many) / (many - few)
    max_difference = np.abs(table["es"].to_numpy() - [reference[name]["es"] for name in sets]).max()
    print_timing("HistoAtlas, 1 cluster", one_cluster_seconds, f"scores within {max_difference:.0e} of gseapy's")
    print_timing("gseapy, 1 cluster", baseline, f"scaled from {few} and {many} permutations")
    print(
        f"One cluster: {baseline[0] / one_cluster_seconds[0]:.0f}x gseapy "
        f"({baseline[1] / one_cluster_seconds[1]:.0f}x by CPU time)."
    )
    print(
        f"All {arguments.clusters}: "
        f"{arguments.clusters * baseline[0] / all_clusters_seconds[0]:.0f}x gseapy run once for each."
    )


if __name__ == "__main__":
    main()
