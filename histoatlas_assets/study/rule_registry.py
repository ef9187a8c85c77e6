"""The registry of the transport test's pass rules. It cannot be recomputed, so it is stored outside the results."""

import hashlib
import json
from pathlib import Path
from typing import Any

import polars as pl

from histoatlas_assets.atomic_io import write_atomically, write_json
from histoatlas_assets.errors import InputError
from histoatlas_assets.timestamps import get_timestamp

RULES_DIRECTORY = "transport-rules"
_AMENDMENT_SCHEMA = pl.Schema(
    {"number": pl.Int64(), "after_results": pl.Boolean()}
    | dict.fromkeys(("registered_at", "rule_sha256", "changes"), pl.String())
)


class RuleRegistry:
    """Stores each rule in a file named by its SHA-256. ``log.json`` lists the rules in order, with their outcomes."""

    def __init__(self, root: Path) -> None:
        self._directory = root / RULES_DIRECTORY
        self._log = self._directory / "log.json"
        try:
            self._entries: list[dict[str, Any]] = json.loads(self._log.read_bytes()) if self._log.exists() else []
            files = {
                entry["rule_sha256"]: self._get_rule_path(entry["rule_sha256"]).read_bytes() for entry in self._entries
            }
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self._directory} is damaged ({error}). Restore it from a backup.") from error
        for digest, content in files.items():
            if hashlib.sha256(content).hexdigest() != digest:
                raise InputError(
                    f"{self._get_rule_path(digest)} has changed since it was registered. Restore it, and change the "
                    "rule under [transport], which records an amendment."
                )

    def _get_rule_path(self, digest: str) -> Path:
        return self._directory / f"{digest}.json"

    def register_rule(self, rule: dict[str, Any]) -> str:
        """Make ``rule`` the current rule and return its hash. A change from the previous rule is an amendment."""
        content = (json.dumps(rule, indent=1, sort_keys=True) + "\n").encode()
        digest = hashlib.sha256(content).hexdigest()
        previous_digest = self._entries[-1]["rule_sha256"] if self._entries else None
        if digest != previous_digest:
            previous_rule = json.loads(self._get_rule_path(previous_digest).read_bytes()) if previous_digest else rule
            changes = [
                f"{key}: {json.dumps(previous_rule.get(key))} to {json.dumps(rule.get(key))}"
                for key in sorted({*previous_rule, *rule})
                if previous_rule.get(key) != rule.get(key)
            ]
            with write_atomically(self._get_rule_path(digest)) as staging_path:
                staging_path.write_bytes(content)
            self._entries.append(
                {
                    "registered_at": get_timestamp(),
                    "rule_sha256": digest,
                    "changes": "; ".join(changes),
                    "after_results": any(entry["verdicts"] for entry in self._entries),
                    "verdicts": [],
                }
            )
            write_json(self._log, self._entries)
        return digest

    def record_outcome(self, passed: bool | None, dry_run: bool) -> None:
        """Record an outcome under the current rule. Dry runs are recorded too, because they also reveal results."""
        self._entries[-1]["verdicts"].append({"at": get_timestamp(), "passed": passed, "dry_run": dry_run})
        write_json(self._log, self._entries)

    def list_amendments(self) -> pl.DataFrame:
        """Return one row per registered rule. Number 0 is the original rule."""
        return pl.DataFrame(
            [{"number": number, **entry} for number, entry in enumerate(self._entries)], _AMENDMENT_SCHEMA
        )
