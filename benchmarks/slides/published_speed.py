"""Time one window of a published network with random weights on one core, and compare it with the compact model.

    python -m benchmarks.slides.published_speed hovernet

The model's extra must be installed. Slide reading and map decoding are not timed.
"""

import argparse
import resource
import time
from pathlib import Path

import numpy as np
import torch

from histoatlas_assets.sources.models.published.catalog import PUBLISHED_MODELS
from histoatlas_assets.sources.models.published.networks import BUILDERS
from histoatlas_assets.sources.models.registry import find_model


def main() -> None:
    models = {model.name: model for model in PUBLISHED_MODELS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=models)
    model = models[parser.parse_args().model]
    torch.set_num_threads(1)
    network, _ = BUILDERS[model.extra](model, {})
    network.module.eval()
    started = time.process_time()
    with torch.inference_mode():
        network.forward(torch.rand(1, network.input_px, network.input_px, 3).permute(0, 3, 1, 2) * 255)
    seconds_per_mm2 = (time.process_time() - started) / (network.output_px * model.mpp / 1000) ** 2
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{model.name}: {seconds_per_mm2:,.0f} core-seconds per mm², peak {peak_gb:.1f} GB")

    compact = find_model("compact", model.task, Path()).load_segmenter()
    started = time.process_time()
    compact(np.full((round(1000 / compact.mpp),) * 2 + (3,), 200, np.uint8))
    print(f"compact: {time.process_time() - started:.1f} core-seconds per mm²")


if __name__ == "__main__":
    main()
