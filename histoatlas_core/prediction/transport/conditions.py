"""Contrasts between AUROCs, and the conditions of the pass rule that are evaluated from them."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import NamedTuple

from histoatlas_core.prediction.transport.config import PassRuleConfig
from histoatlas_core.prediction.transport.scoring import BootstrapEstimate

AucEstimates = Mapping[tuple[str, str], BootstrapEstimate]
"""Estimates keyed by split and role: ``baseline``, ``block``, ``both``, ``strong_baseline`` or ``strong_both``."""

GAIN_CONTRASTS = {"gain": ("baseline", "both"), "strong_gain": ("strong_baseline", "strong_both")}
_HARD_SPLITS = "slide", "site"


class Contrast(NamedTuple):
    estimate: BootstrapEstimate
    description: str
    threshold: float


class ConditionResult(NamedTuple):
    met: bool | None
    """None if a split that the condition needs was not run."""
    description: str


def compute_contrasts(
    aucs: AucEstimates, names: Mapping[str, str], splits: list[str], rule: PassRuleConfig
) -> dict[tuple[str, str], Contrast]:
    """Return the contrasts keyed by name and split. ``names`` maps each role to its display name."""
    contrasts = {}
    role_pairs = GAIN_CONTRASTS | ({"lead": ("baseline", "block")} if names["baseline"] != "chance" else {})
    for name, (reference_role, compared_role) in role_pairs.items():
        threshold = rule.min_strong_gain if name == "strong_gain" else rule.min_gain
        for split in (split for split in splits if (split, reference_role) in aucs and (split, compared_role) in aucs):
            description = f"{names[compared_role]}, less {names[reference_role]}"
            contrasts[name, split] = Contrast(
                aucs[split, compared_role] - aucs[split, reference_role], description, threshold
            )
    for easier_split, split in pairwise(splits):
        description = f"{names['block']} in the {easier_split} split, less in the {split} split"
        contrasts["fall", split] = Contrast(
            aucs[easier_split, "block"] - aucs[split, "block"], description, rule.min_gain
        )
    for split in (split for split in splits[1:] if ("lead", split) in contrasts):
        description = f"the fall of {names['block']} from the {splits[0]} split, less that of {names['baseline']}"
        fall = contrasts["lead", splits[0]].estimate - contrasts["lead", split].estimate
        contrasts["extra_fall", split] = Contrast(fall, description, rule.min_gain)
    return contrasts


def evaluate_kleene_or(values: Iterable[bool | None]) -> bool | None:
    """Return the three-valued OR: True if any value is True, False if all are False, otherwise None (also if empty)."""
    distinct = set(values)
    return True if True in distinct else False if distinct == {False} else None


def _evaluate_kleene_and(*values: bool | None) -> bool | None:
    return False if False in values else None if None in values else True


def evaluate_conditions(
    contrasts: Mapping[tuple[str, str], Contrast], unit: str, has_strong_baseline: bool, rule: PassRuleConfig
) -> dict[str, ConditionResult]:
    """Evaluate the conditions that apply to ``unit``, which is ``slide`` or ``patient``."""
    estimates = {key: contrast.estimate for key, contrast in contrasts.items()}
    threshold = rule.min_gain

    def is_contrast_above(name: str, split: str, minimum: float = threshold) -> bool | None:
        return estimates[name, split].is_significantly_above(minimum) if (name, split) in estimates else None

    gain_description = f"The block adds {threshold:g} or more to the baseline's AUROC, with its interval above 0,"
    results = {}
    if unit == "patient":
        results["gain"] = ConditionResult(
            is_contrast_above("gain", "patient"), f"{gain_description} on held-out patients"
        )
        if has_strong_baseline:
            is_loss_acceptable = estimates["gain", "patient"].value >= -rule.max_loss
            results["strong_gain"] = ConditionResult(
                _evaluate_kleene_and(
                    is_contrast_above("strong_gain", "patient", rule.min_strong_gain), bool(is_loss_acceptable)
                ),
                f"The strong block adds {rule.min_strong_gain:g} or more to the strong baseline, with its interval "
                f"above 0, and the block takes no more than {rule.max_loss:g} from the baseline",
            )
    else:
        hard_splits = [split for split in _HARD_SPLITS if ("gain", split) in estimates]
        results["gain"] = ConditionResult(
            _evaluate_kleene_and(
                is_contrast_above("gain", "region"),
                evaluate_kleene_or(is_contrast_above("gain", split) for split in hard_splits),
            ),
            f"{gain_description} on held-out regions and on held-out slides or sites",
        )
        steps = [estimates.get(("fall", split)) for split in ("region", "slide")]
        falls = [step for step in steps if step]
        results["ladder"] = ConditionResult(
            all(step.is_significantly_above(0) for step in falls)
            and bool(sum(step.value for step in falls) >= threshold)
            if all(steps)
            else None,
            f"The block's AUROC falls from random patches to regions and again to slides, "
            f"by {threshold:g} or more in all",
        )
        if random_lead := estimates.get(("lead", "random")):
            extra_falls, leads = ([estimates[name, split] for split in hard_splits] for name in ("extra_fall", "lead"))
            results["unequal_degradation"] = ConditionResult(
                evaluate_kleene_or(
                    fall.is_significantly_above(threshold) or fall.is_significantly_below(threshold)
                    for fall in extra_falls
                ),
                f"From random patches to held-out slides or sites, block and baseline fall {threshold:g} or more apart",
            )
            results["rank_swap"] = ConditionResult(
                evaluate_kleene_or(
                    lead.is_significantly_below(threshold)
                    if random_lead.is_significantly_above(threshold)
                    else random_lead.is_significantly_below(threshold) and lead.is_significantly_above(threshold)
                    for lead in leads
                ),
                f"One leads by {threshold:g} or more on random patches, and the other on held-out slides or sites",
            )
    return results | {
        "survives_site": ConditionResult(is_contrast_above("gain", "site"), f"{gain_description} on held-out sites")
    }
