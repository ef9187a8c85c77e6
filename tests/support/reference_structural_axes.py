"""A reference implementation of the 42 axes in scikit-image and SciPy, for the tests and the benchmark."""

from itertools import combinations

import numpy as np
from scipy import ndimage, optimize, spatial
from skimage import feature, filters, measure, morphology

blur = ndimage.gaussian_filter


def scale_to_unit_range(plane):
    return (plane - plane.min()) / (plane.max() - plane.min() + 1e-8)


def apply_difference_of_gaussians(plane):
    return np.maximum(0, blur(plane, 1) - 0.65 * blur(plane, 3))


def compute_inactive_fraction(plane):
    return np.mean(scale_to_unit_range(plane) < 0.18)


def compute_gradient_magnitude(plane):
    gy, gx = np.gradient(plane)
    return np.sqrt(gx**2 + gy**2)


def compute_orientation_entropy(plane, bins, where=...):
    gy, gx = np.gradient(plane)
    direction = (np.arctan2(gy, gx) + np.pi) % (2 * np.pi)
    weights = np.histogram(direction[where], bins, (0, 2 * np.pi), weights=np.sqrt(gx**2 + gy**2)[where])[0]
    probabilities = weights[weights > 0] / weights.sum()
    return -(probabilities * np.log(probabilities)).sum() / np.log(bins)


def compute_centroid(plane):
    y, x = ndimage.center_of_mass(plane)
    return np.array([x / plane.shape[1], y / plane.shape[0]])


def compute_edge_axes(plane, lightness):
    active, (height, width) = scale_to_unit_range(plane) >= 0.18, plane.shape
    points = np.argwhere(active)
    hull_sample = points[np.linspace(0, len(points) - 1, min(len(points), 1500)).astype(int)]
    top, left = int(0.15 * height), int(0.15 * width)
    return {
        "rv": compute_inactive_fraction(plane),
        "mu": plane[plane >= np.percentile(plane, 75)].sum() / plane.sum(),
        "sdi": np.linalg.norm(points - points.mean(axis=0), axis=1).mean() / np.hypot(height, width),
        "rho": min(150, 100 * len(points) / spatial.ConvexHull(hull_sample).volume),
        "xp": 1 - plane[top:-top, left:-left].sum() / plane.sum(),
        "theta": 1 - compute_orientation_entropy(lightness, 8, active),
        "ds": 2 * ndimage.distance_transform_edt(active)[active].mean() / min(height, width),
    }


def compute_turning_angles(path, epsilon=1e-8):
    steps = np.diff(path, axis=0)
    units = steps / (np.linalg.norm(steps, axis=1, keepdims=True) + epsilon)
    return np.arccos(np.clip((units[1:] * units[:-1]).sum(axis=1), -1, 1))


def measure_voids(lightness):
    smoothed = blur(lightness, 3)
    mask = smoothed <= filters.threshold_local(smoothed, max(31, min(smoothed.shape) // 10 | 1), offset=-0.02)
    mask = morphology.closing(morphology.opening(mask, morphology.disk(2)), morphology.disk(3))
    mask = morphology.remove_small_objects(mask, max_size=max(64, mask.size // 500) - 1)
    components = measure.regionprops(measure.label(mask))
    ratios = [
        component.axis_major_length / component.axis_minor_length
        for component in components
        if component.axis_minor_length
    ]
    largest = max((component.area for component in components), default=0)
    return {"g2_V": mask.mean(), "g2_n": len(components), "g2_AR": np.mean(ratios or 1), "g2_cut": largest / mask.size}


def measure_contours(lightness):
    low, high = np.percentile(np.floor(255 * lightness), [85, 97]) / 255
    contours = [
        contour for contour in measure.find_contours(feature.canny(lightness, 1, low, high), 0.5) if len(contour) >= 5
    ]
    angles = [compute_turning_angles(contour) for contour in contours]
    crossing_rates = [
        np.count_nonzero(np.diff(np.sign(contour_angles - contour_angles.mean()))) / len(contour)
        for contour_angles, contour in zip(angles, contours, strict=True)
    ]
    return {
        "g3_kvar": np.mean([contour_angles.var() for contour_angles in angles] or 0),
        "g3_infl": np.mean(crossing_rates or 0),
    }


def compute_sci(lightness):
    magnitude, (y, x) = compute_gradient_magnitude(lightness), np.array(lightness.shape) // 2
    quadrants = magnitude[:y, :x], magnitude[:y, x:], magnitude[y:, :x], magnitude[y:, x:]
    balance = 1 / (1 + 1000 * np.var([quadrant.mean() for quadrant in quadrants]))
    alignment = 1 - compute_orientation_entropy(lightness, 18)
    scale_stability = 1 / (
        1 + 100 * np.var([compute_gradient_magnitude(blur(lightness, sigma)).mean() for sigma in (1, 2, 4)])
    )
    first = (lightness - lightness.mean()).ravel()[:1000]
    correlation = np.correlate(first, first, "full")
    repetition = 2 * np.abs(correlation / correlation.max()).mean()
    return np.clip(5 * (0.30 * balance + 0.30 * alignment + 0.25 * scale_stability + 0.15 * repetition), 0, 5)


def compute_vcli(axes):
    def standardize_value(value, centre, scale):
        return np.clip((value - centre) / scale, -3.5, 3.5)

    z1 = standardize_value(axes["g1_len"], 0.05, 0.04) + 0.5 * standardize_value(axes["g1_curv"], 0.3, 0.25)
    z2 = (
        standardize_value(axes["g2_V"], 0.3, 0.2)
        + 0.75 * standardize_value(np.log1p(axes["g2_cut"]), 0.5, 0.4)
        + 0.5 * standardize_value(axes["g2_AR"], 2, 1.5)
    )
    z2 += 0.5 * standardize_value(-min(128, axes["g2_n"]), -30, 20)
    z3 = standardize_value(np.log1p(axes["g3_kvar"]), 0.3, 0.3) + standardize_value(axes["g3_infl"], 0.2, 0.2)
    z4 = 0.5 * standardize_value(axes["g4_s1"], 2.5, 1) + 0.5 * standardize_value(-axes["g4_slope"], 0.10, 0.15)
    return np.clip(2.5 + 2.5 / 3.5 * (0.25 * z1 + 0.20 * z2 + 0.27 * z3 + 0.20 * z4 + 0.016 * axes["sci"]), 0, 5)


def fit_radial_decay(plane, y, x):
    rows, columns = np.indices(plane.shape)
    radius = np.hypot(rows - float(np.float32(y)), columns - float(np.float32(x)))
    rings = np.bincount(np.minimum(radius / radius.max() * 60, 59).astype(int).ravel(), plane.ravel(), 60) / plane.sum()

    def compute_decay(rate):
        decay = np.exp(-rate * np.linspace(0, 1, 60))
        return decay / decay.sum()

    rate = optimize.minimize_scalar(
        lambda rate: ((compute_decay(rate) - rings) ** 2).sum(), bounds=(0.1, 200), method="bounded"
    ).x
    return 1 - spatial.distance.jensenshannon(rings, compute_decay(rate))


def compute_reference_axes(rgb):
    srgb = rgb / 255
    linear = np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    y = linear @ [0.2126729, 0.7151522, 0.0721750]
    lightness = (116 * np.where(y > (6 / 29) ** 3, np.cbrt(y), y / (3 * (6 / 29) ** 2) + 4 / 29) - 16) / 100
    lms = np.maximum(0, linear @ np.array([[0.38971, 0.68898, -0.07868], [-0.22981, 1.18340, 0.04641], [0, 0, 1]]).T)
    long, medium, short = np.moveaxis(lms, 2, 0)
    stains = np.array([[0.644211, 0.716556, 0.266844], [0.092789, 0.954111, 0.283111], [0, 0, 1]])
    concentrations = np.maximum(0, -np.log10(np.clip(srgb, 1e-6, 1)) @ np.linalg.inv(stains).T)
    h, e = scale_to_unit_range(concentrations[..., 0]), scale_to_unit_range(concentrations[..., 1])
    b = scale_to_unit_range(compute_gradient_magnitude(lightness))
    rg, yb = (
        scale_to_unit_range(apply_difference_of_gaussians(scale_to_unit_range(np.maximum(0, long - medium)))),
        scale_to_unit_range(
            apply_difference_of_gaussians(scale_to_unit_range(np.maximum(0, long + medium - 2 * short)))
        ),
    )
    k, cones = (
        scale_to_unit_range(b * rg),
        [scale_to_unit_range(long), scale_to_unit_range(medium), scale_to_unit_range(short)],
    )
    responses = [apply_difference_of_gaussians(cone) for cone in cones]
    strong = b[b > 0.18]
    low, high = np.percentile(strong, [30, 70]) if len(strong) > 100 else np.percentile(b, [70, 90])
    gap = ((b > 0.18) & ~feature.canny(lightness, 1, low, max(high, 1.5 * low, low + 0.001))).astype(float)

    axes = {
        "gap_rv": compute_inactive_fraction(gap),
        "gap_theta": 1 - compute_orientation_entropy(lightness, 8, gap > 0),
        "gap_delta_vs_baseline": compute_inactive_fraction(gap) - compute_inactive_fraction(b),
        "gap_ds": 2 * ndimage.distance_transform_edt(gap)[gap > 0].mean() / min(gap.shape),
    }
    radii = feature.blob_dog(h, 6, 20, 1.6, 0.05)[:, 2] * np.sqrt(2)
    axes["blob_density"] = len(radii) / h.size * 10_000
    axes["blob_size_mean"], axes["blob_size_cv"] = (radii.mean(), radii.std() / radii.mean()) if len(radii) else (0, 0)
    axes |= {f"k_{name}": value for name, value in compute_edge_axes(k, lightness).items()}
    axes |= {f"b_{name}": value for name, value in compute_edge_axes(b, lightness).items()}
    mixed = [apply_difference_of_gaussians((first + second) / 2) for first, second in combinations(cones, 2)]
    fields = [
        b,
        rg,
        yb,
        *map(scale_to_unit_range, responses + mixed),
        scale_to_unit_range(apply_difference_of_gaussians(h)),
        scale_to_unit_range(apply_difference_of_gaussians(e)),
    ]
    axes["omega"] = spatial.distance.pdist(
        [compute_centroid(plane) for plane in fields if compute_inactive_fraction(plane) < 0.97]
    ).mean()
    axes["gamma"] = compute_inactive_fraction(k) - compute_inactive_fraction(
        scale_to_unit_range(np.maximum.reduce(responses))
    )
    axes["delta_r"] = compute_inactive_fraction(k) - compute_inactive_fraction(b)
    axes["beta"] = 1 - compute_inactive_fraction(scale_to_unit_range(np.where(b < 0.18, rg, 0)))
    blurred = {sigma: blur(lightness, sigma) for sigma in (2, 4, 8, 16, 32)}
    path = np.array([compute_centroid(plane) for plane in blurred.values()])
    axes["g1_len"] = np.linalg.norm(np.diff(path, axis=0), axis=1).sum()
    axes["g1_curv"] = compute_turning_angles(path).mean()
    axes |= measure_voids(lightness) | measure_contours(lightness)
    axes |= {
        f"g4_s{sigma}": 5 * compute_orientation_entropy(plane, 36)
        for sigma, plane in ((1, lightness), (8, blurred[8]), (32, blurred[32]))
    }
    axes["g4_slope"] = (axes["g4_s32"] - axes["g4_s1"]) / np.log(32)
    axes["sci"] = compute_sci(lightness)
    axes["vcli_g"] = compute_vcli(axes)
    axes["rc_f"] = fit_radial_decay(k, (k.shape[0] - 1) / 2, (k.shape[1] - 1) / 2)
    axes["rc_s"] = fit_radial_decay(k, *ndimage.center_of_mass(k))
    axes["drc"] = axes["rc_s"] - axes["rc_f"]
    return {name: float(value) for name, value in axes.items()}
