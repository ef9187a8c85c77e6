"""Encode CoNSeP's labels as HoVer maps, decode them, and score the result against the labels and MONAI's decoder.

    python -m benchmarks.accuracy.hover_round_trip DATA/nuclei/consep

This measures the error of decoding perfect maps, and not the accuracy of any network. Blurred maps simulate a network's
smoother output. MONAI's decoder uses the published settings, and assigns no types here.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import polars as pl
import torch
from monai.apps.pathology.transforms import post

from benchmarks.support.encoded_hover_maps import TYPES, build_oracle_detector, decode_maps, encode_maps, read_consep
from histoatlas_core.labels import CELL_TYPES
from histoatlas_core.segmentation.interface import Nuclei, extract_nuclei
from histoatlas_core.segmentation.nuclei.outlines import measure_polygons
from histoatlas_core.training.metrics import MATCH_UM, compute_matched_ious, match_points


def decode_with_monai(rgb: np.ndarray, mpp: float) -> Nuclei:
    nucleus, maps, _ = (branch[0] for branch in decode_maps(torch.from_numpy(rgb).permute(2, 0, 1)[None].float()))
    mask = post.GenerateWatershedMask()(nucleus)
    borders = post.GenerateInstanceBorder(kernel_size=21)(mask, maps)
    seeds = post.GenerateWatershedMarkers(threshold=0.4, radius=2)(mask, borders)
    return extract_nuclei(np.asarray(post.Watershed()(post.GenerateDistanceMap()(mask, borders), mask, seeds))[0], mpp)


def score_nuclei(predicted: Nuclei, expected: Nuclei) -> dict[str, float]:
    outlines = [nuclei.anchor_um[:, None] + nuclei.outline_um for nuclei in (predicted, expected)]
    rows, columns = match_points(*(measure_polygons(polygons).centroid for polygons in outlines), MATCH_UM)
    total_count = len(predicted.score) + len(expected.score)
    correct_type_count = (predicted.cell_type[rows] == expected.cell_type[columns]).sum()
    return {
        "total_count": total_count,
        "pairs": len(rows),
        "correct_type_count": correct_type_count,
        "pq": 2 * compute_matched_ious(*outlines).sum() / total_count,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("consep", type=Path)
    parser.add_argument("--tiles", type=int, default=27)
    arguments = parser.parse_args()
    codes, rows = np.array([CELL_TYPES.index(name) for name in ("other", *TYPES)], np.uint8), []
    for name in pl.read_csv(arguments.consep / "index.csv")["id"].head(arguments.tiles):
        labels, type_indices = read_consep(arguments.consep, name)
        for step, blur_um in ((1, 0), (1, 0.5), (2, 0)):
            mpp, sampled = 0.25 * step, labels[::step, ::step]
            rgb, expected = (
                encode_maps(sampled, type_indices, blur_um / mpp),
                extract_nuclei(sampled, mpp, codes[type_indices]),
            )
            decoders = {"HistoAtlas": build_oracle_detector(mpp)}
            if step == 1:
                decoders["MONAI"] = lambda rgb: decode_with_monai(rgb, 0.25)
            for decoder, decode in decoders.items():
                started = time.process_time()
                predicted = decode(rgb)
                case = {"mpp": mpp, "blur_um": float(blur_um), "decoder": decoder, "s": time.process_time() - started}
                rows.append(case | score_nuclei(predicted, expected))
    scores = pl.DataFrame(rows).group_by("mpp", "blur_um", "decoder", maintain_order=True)
    print(
        scores.agg(
            detection_f1=2 * pl.sum("pairs") / pl.sum("total_count"),
            pq=pl.mean("pq"),
            type_accuracy=pl.when(pl.first("decoder") == "HistoAtlas").then(
                pl.sum("correct_type_count") / pl.sum("pairs")
            ),
            core_s_per_tile=pl.mean("s"),
        )
    )


if __name__ == "__main__":
    main()
