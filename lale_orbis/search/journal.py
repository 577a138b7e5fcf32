"""The journal: a JSON Lines file with a header that identifies a search, then one line per finished trial.

It holds no rows and no scores, so a resumed search refits the learners whose scores it needs.
"""

import json
import os
import threading
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_ndtr

from ..fairness.goal import Goal
from ..fairness.inference import compute_z_score
from ..files.filesystem import wrap_write_errors, write_atomically
from ..utils.schemas import get_parameter_defaults
from .identity import UNVERIFIABLE, describe_parameters, is_same_description
from .trials import Trial

FORMAT, VERSION = "lale-orbis journal", 3
_HEADER_PREFIX = json.dumps({"format": FORMAT})[:-1].encode()

# Fields of a trial and keys of its candidates, by their names in formats 1 and 2.
_RENAMED_FIELDS = {
    "given_weights": "fixed_weights",
    "longest_fit": "max_fit_seconds",
    "settled": "parameter_overrides",
    "platt": "platt_coefficients",
    "behind": "log_odds_deficits",
    "untuned_fairness": "unconstrained_fairness",
    "cut": "threshold",
    "shown": "is_satisfied",
    "refuted": "is_violated",
}
# For each earlier format, the defaults that differ from the current ones. A resumed search keeps the earlier
# meaning of a None, and takes the current value of any other default.
_EARLIER_DEFAULTS: dict[int, dict[str, Any]] = {
    1: {"repairs": ["none", "weight", "parity"], "intersectional": False, "confidence": 0.99},
    2: {"repairs": ["none", "weight", "parity"]},
}


class Journal:
    """Stores finished trials, and recalls those of an earlier run of the same search.

    Parameters
    ----------
    path : path or None
        With None, nothing is stored.
    hash_rows : callable
        Returns the fingerprint of the data.
    parameters : dict
        The search's parameters that a resumed search must not change.
    seed : int
        The seed of a new journal. An existing one sets the attribute `seed` to its own.

    Attributes
    ----------
    migrated_trials : list of Trial
        The trials of earlier formats. Those whose measures cannot be trusted have no `members`.
    pinned_defaults : dict
        What a parameter of None meant in the format that the journal began with.
    """

    def __init__(
        self,
        path: str | os.PathLike | None,
        hash_rows: Callable[[], str],
        parameters: dict[str, Any],
        seed: int,
    ) -> None:
        self.path, self.seed = None if path is None else Path(path).expanduser(), seed
        self.migrated_trials: list[Trial] = []
        self.pinned_defaults: dict[str, Any] = {}
        self._trials: dict[str, Trial] = {}
        self._lock = threading.Lock()
        if self.path is None:
            return
        data = {"data": hash_rows()}
        if self.path.exists() and (lines := _read_lines(self.path)):
            self._load_trials(lines[0], lines[1:], data, parameters)

        # Rewriting drops a line that a crash truncated, and upgrades an earlier format.
        header = {
            "format": FORMAT,
            "version": VERSION,
            "seed": self.seed,
            "pinned_defaults": self.pinned_defaults,
        }
        lines = [header | {"identity": data | describe_parameters(parameters)}]
        lines += map(asdict, [*self.migrated_trials, *self._trials.values()])
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(self.path) as draft:
            draft.write_bytes(b"".join(map(_encode_line, lines)))

    def find_trial(self, trial: Trial) -> Trial | None:
        """Return the stored results of a trial with the same configuration, if there are any."""
        stored = self._trials.get(trial.key)
        return None if stored is None else replace(stored, number=trial.number, origin=trial.origin)

    def append_trial(self, trial: Trial) -> None:
        if self.path is not None:
            with self._lock, wrap_write_errors(self.path), self.path.open("ab") as file:
                file.write(_encode_line(asdict(trial)))
                file.flush()
                os.fsync(file.fileno())

    def _load_trials(self, header: dict, entries: list[dict], data: dict, parameters: dict[str, Any]) -> None:
        version, stored = header["version"], header["identity"]
        earlier_defaults, defaults = _EARLIER_DEFAULTS.get(version, {}), get_parameter_defaults("search")
        pinned = {name: value for name, value in earlier_defaults.items() if stored.get(name) is None}
        self.seed, self.pinned_defaults = header["seed"], header.get("pinned_defaults", pinned)
        current = data | describe_parameters(parameters, is_earlier_format=version < VERSION)

        def is_unchanged(name: str) -> bool:
            old, new = stored[name], current.get(name)
            if name in self.pinned_defaults:
                old, new = old or self.pinned_defaults[name], new or self.pinned_defaults[name]
            was_default = name in earlier_defaults and old == earlier_defaults[name]
            return is_same_description(old, new) or (
                was_default and new is not None and new == defaults.get(name)
            )

        stored = dict.fromkeys(["eligibility", "text_features"]) | stored  # Earlier formats had neither.
        if changed := [name for name in stored if not is_unchanged(name)]:
            raise ValueError(
                f"The journal {self.path} is from a search with other {', '.join(changed)}. "
                "Restore that, or use another journal."
            )
        try:
            trials = [_migrate_trial(entry, version, stored) for entry in entries]
        except (TypeError, KeyError) as error:
            raise _create_damage_error(self.path) from error
        if UNVERIFIABLE in json.dumps([stored, current]):
            # All are measured again. The planner proposes those of the current format by itself.
            trials = [replace(trial, point=None, members=[]) for trial in trials if trial.is_migrated]
        self.migrated_trials = [trial for trial in trials if trial.is_migrated]
        self._trials = {trial.key: trial for trial in trials if not trial.is_migrated}


def _migrate_trial(entry: dict, version: int, identity: dict) -> Trial:
    if version == VERSION:
        return Trial(**entry)
    entry = {_RENAMED_FIELDS.get(name, name): value for name, value in entry.items()}
    candidates = {_RENAMED_FIELDS.get(name, name): values for name, values in entry.pop("candidates").items()}
    if version == 1:  # it measured pooled groups, so its trials are only listed, or measured again
        names = ["number", "origin", "learner", "hyperparameters", "repair", "levels", "stage", "status"]
        entry = {name: entry[name] for name in [*names, "error", "seconds", "max_fit_seconds"]}
        entry |= {"point": None, "members": []}
    elif "standard" in candidates:  # format 2 had six constraint tiers, the first two with the full margin
        goal, tiers = Goal.from_parameters(identity), np.array(candidates.pop("standard"))
        estimates, bounds = np.array(candidates["fairness"]), np.array(candidates["bound"])
        margin_fractions = (estimates - goal.min_fairness) / (estimates - bounds).clip(min=1e-9)
        z_scores = compute_z_score(goal.confidence) * margin_fractions.clip(max=1)
        candidates["is_feasible"], candidates["has_margin"] = (tiers < 6).tolist(), (tiers < 2).tolist()
        candidates["log_probability_fair"] = log_ndtr(z_scores).tolist()
    return Trial(**entry, candidates=candidates, is_migrated=True)


def _encode_line(entry: dict) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def _read_lines(path: Path) -> list[dict]:
    """Parse the complete lines of a journal."""
    content = path.read_bytes()
    if content[: len(_HEADER_PREFIX)] != _HEADER_PREFIX[: len(content)]:
        raise ValueError(f"{path} is not a search journal, so it was not modified. Use another path.")
    *lines, _truncated = content.split(b"\n")
    try:
        if lines and (version := json.loads(lines[0])["version"]) > VERSION:
            raise ValueError(
                f"The journal {path} has the newer format {version}. Upgrade lale-orbis to resume it."
            )
        return list(map(json.loads, lines))
    except (json.JSONDecodeError, UnicodeDecodeError, TypeError, KeyError) as error:
        raise _create_damage_error(path) from error


def _create_damage_error(path: Path | None) -> ValueError:
    return ValueError(f"The journal {path} is damaged. Remove it to start again.")
