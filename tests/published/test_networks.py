"""Load the published architectures with random weights, saved in their authors' checkpoint formats.

Each package's own loader and preprocessing are the reference.
"""

import subprocess
import sys
from importlib.util import find_spec, module_from_spec

import numpy as np
import pytest
import torch
from monai.networks.nets import HoVerNet
from monai.transforms import ScaleIntensityRange

from histoatlas_assets.demo.pyramid import write_pyramid
from histoatlas_assets.sources.models.registry import find_model
from histoatlas_assets.sources.segmentations.class_mapping import resolve_class_name
from histoatlas_core.imaging.synthetic import MPP, Morphology, generate_section
from histoatlas_core.labels import CELL_TYPES, Tissue
from tests.support.studies import get_recomputed_tasks, get_record_times, read_result, run_cli

BCSS = "fcn_resnet50_unet-bcss"


@pytest.fixture(scope="module")
def rgb():
    return generate_section(512, Morphology(), np.random.default_rng(0)).rgb


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return tmp_path_factory.mktemp("study")


def save_weights(weights, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(weights, path)
    return path


def calibrate_batch_norm(module):
    """Fit the batch norm statistics to noise; otherwise random weights produce activations in the millions."""
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        module.train()(torch.rand(1, 3, 256, 256) * (1 if isinstance(module, HoVerNet) else 255))
    return module.eval()


def save_histoplus(study, magnification):
    from lazyslide_models.segmentation.cellvit_family.histoplus import HistoPLUSModel

    torch.manual_seed(0)
    tensors = HistoPLUSModel({"20x": 224, "40x": 448}[magnification]).state_dict()
    tensors = {key.replace("feature_extractor.model.", "feature_extractor."): value for key, value in tensors.items()}
    tensors |= {f"backbone.feature_extractor.norm.{part}": torch.ones(768) for part in ("weight", "bias")}
    return save_weights(tensors, study / magnification / f"histoplus_cellvit_segmentor_{magnification}.pt")


@pytest.fixture(scope="module")
def histoplus_20x(study):
    return save_histoplus(study, "20x")


@pytest.fixture(scope="module")
def tiatoolbox_entry():
    import tiatoolbox

    return tiatoolbox.rcParam["pretrained_model_info"][BCSS]


@pytest.fixture(scope="module")
def tiatoolbox_unet(tiatoolbox_entry):
    """Import the network's module without its parent packages, since tiatoolbox's dependencies are not installed."""
    for package in ("tiatoolbox.models", "tiatoolbox.models.architecture"):
        sys.modules[package] = module_from_spec(find_spec(package))
    from tiatoolbox.models.architecture.unet import UNetModel

    torch.manual_seed(0)
    return calibrate_batch_norm(UNetModel(**tiatoolbox_entry["architecture"]["kwargs"]))


@pytest.fixture(scope="module")
def bcss(study, tiatoolbox_unet):
    tiatoolbox_unet.clf.bias.data[3:] = -3  # mostly viable tissue, so that a slide passes QC
    return save_weights(tiatoolbox_unet.state_dict(), study / "bcss" / f"{BCSS}.pth")


def build_hover_maps(nucleus, distances, types):
    return torch.cat([nucleus.softmax(1)[:, 1:], distances, types.argmax(1, keepdim=True)], dim=1).permute(0, 2, 3, 1)


def assert_same_maps(actual, reference):
    assert actual[..., :3].std(axis=(0, 1, 2)).min() > 0
    np.testing.assert_allclose(actual[..., :3], reference[..., :3], atol=1e-3 * actual[..., :3].std(), rtol=1e-3)
    assert (actual[..., 3] == reference[..., 3].numpy()).mean() > 0.999


def test_histoplus_uses_training_window_size(study, rgb):
    save_histoplus(study, "40x")
    segmenter = find_model("40x", "cells", study).load_segmenter()
    assert (segmenter.mpp, set(segmenter.classes)) == (0.25, set(CELL_TYPES))
    assert segmenter.predict(rgb[None, :448, :448]).shape == (1, 384, 384, 4)


def test_histoplus_agrees_with_its_package(study, histoplus_20x, rgb, monkeypatch):
    from lazyslide_models.segmentation import HistoPLUS

    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: histoplus_20x)
    actual, reference = find_model("20x", "cells", study).load_segmenter(), HistoPLUS("20x")
    assert actual.names == tuple(resolve_class_name("cells", name, {}) for name in reference.classes[1:])
    window = rgb[300:524, 400:624].copy()
    with torch.inference_mode():
        branches, _ = reference.model(reference.get_transform()(window)[None])
    expected = build_hover_maps(branches["np"], branches["hv"], branches["tp"])[:, 32:-32, 32:-32]
    assert_same_maps(actual.predict(window[None]), expected)


def test_hovernet_agrees_with_monai(study, rgb):
    torch.manual_seed(0)
    reference = calibrate_batch_norm(HoVerNet(mode="fast", in_channels=3, out_classes=5, adapt_standard_resnet=True))
    save_weights({"model": reference.state_dict()}, study / "hovernet" / "models" / "model.pt")
    actual, tile = find_model("hovernet", "cells", study).load_segmenter(), rgb[300:464, 400:564]
    window = np.pad(tile, ((46, 46), (46, 46), (0, 0)), "symmetric")
    with torch.inference_mode():
        branches = reference(ScaleIntensityRange(0, 255, 0, 1)(window.transpose(2, 0, 1).astype(np.float32))[None])
    expected = build_hover_maps(
        *(branches[branch.value] for branch in (reference.Branch.NP, reference.Branch.HV, reference.Branch.NC))
    )
    assert_same_maps(actual.predict(window[None]), expected)


def test_bcss_agrees_with_tiatoolbox(study, bcss, tiatoolbox_entry, tiatoolbox_unet, rgb):
    actual, reference = find_model("bcss", "tissue", study).load_segmenter(), tiatoolbox_unet
    layout = tiatoolbox_entry["ioconfig"]["kwargs"]
    assert actual.grid[:2] == (layout["patch_input_shape"][0], layout["patch_output_shape"][0])
    assert actual.mpp == layout["input_resolutions"][0]["resolution"]
    logits = []
    for module in (actual._forward, reference):
        module.register_forward_hook(lambda _module, _inputs, output: logits.append(output))
    probabilities = actual.predict(rgb[None, :1024, :1024])
    expected = reference.infer_batch(reference, torch.from_numpy(rgb[None, :1024, :1024]), device="cpu")
    torch.testing.assert_close(logits[0], logits[1][..., 128:-128, 128:-128], atol=1e-3, rtol=1e-3)
    assert probabilities.std(axis=(0, 1, 2)).max() > 0.02
    np.testing.assert_allclose(probabilities, expected.reshape(1, 16, 32, 16, 32, 5).mean(axis=(2, 4)), atol=0.005)
    codes = [Tissue.tumor, Tissue.stroma, Tissue.tils, Tissue.necrosis, Tissue.other]
    assert actual.decode_maps(np.eye(5)[None]).tolist() == [codes]


def test_study_rejects_mismatched_weights_and_runs_with_valid_ones(study, histoplus_20x, bcss, rgb):
    def write_settings(cells):
        qc = "[qc]\nmin_tissue_mm2 = 0.001\nartefacts = false\n"
        (study / "histoatlas.toml").write_text(f'{qc}[models]\ntissue = "bcss"\ncells = "{cells}"\n')

    write_pyramid(study / "slides" / "s.tiff", rgb[400:560, 400:560], MPP)
    (study / "model.pt").symlink_to(bcss)
    write_settings("model.pt")
    assert "is not the weights of hovernet" in run_cli("run", study, status=2)
    assert not (study / "results").exists()

    write_settings("20x")
    run_cli("run", study, "--only", "features")
    assert read_result(study, "slides.parquet")["status"].to_list() == ["ok"]
    unsupported_reasons = {
        reason for reason in read_result(study, "null_features.parquet")["reason"] if "cannot tell" in reason
    }
    assert unsupported_reasons == {"the segmentation cannot tell normal_epithelium tissue"}

    before = get_record_times(study)
    code = "import sys; sys.modules['torch'] = None; from histoatlas_assets.cli import app; app()"
    printed = subprocess.check_output([sys.executable, "-c", code, "run", study, "--only", "features"], text=True)
    assert "Nothing to do" in printed
    assert not get_recomputed_tasks(study, before)
