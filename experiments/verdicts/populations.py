"""Simulated populations. Each has random parameters, and can generate any number of rows."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

_FEATURE_COUNT, _PROXY_COUNT, _AREA_COUNT = 4, 2, 8


@dataclass(frozen=True)
class Population:
    """Groups differ in predictive features, in proxies without predictive value, and by a direct bias."""

    group_shares: list[np.ndarray]  # for each attribute, its groups' shares
    disadvantages: list[np.ndarray]
    proxy_means: list[np.ndarray]
    area_odds: list[np.ndarray]
    effects: np.ndarray
    direct_bias: float
    base_rate: float

    @classmethod
    def draw_random(cls, rng, group_counts, base_rate=None, min_share=0.0):
        """`group_counts` has the number of groups of each attribute."""
        strength = rng.uniform(0.3, 1.2)
        return cls(
            group_shares=[min_share + (1 - n * min_share) * rng.dirichlet([2.0] * n) for n in group_counts],
            disadvantages=[rng.permutation(np.linspace(0, rng.uniform(0.3, 1.2), n)) for n in group_counts],
            proxy_means=[rng.normal(0, strength, (n, _PROXY_COUNT)) for n in group_counts],
            area_odds=[rng.normal(0, strength, (n, _AREA_COUNT)) for n in group_counts],
            effects=rng.uniform(0.4, 1.1, _FEATURE_COUNT),
            direct_bias=rng.uniform(0, 0.6),
            base_rate=rng.uniform(0.1, 0.35) if base_rate is None else base_rate,
        )

    def sample_groups(self, rng, row_count):
        return [rng.choice(len(shares), row_count, p=shares) for shares in self.group_shares]

    def sample_rows(self, rng, groups, severity=1.0, latent_features=None):
        """The table, and each row's probability of label 1. `severity` scales the disadvantages."""
        row_count = len(groups[0])

        def sum_group_effects(by_group):
            return sum(values[group] for values, group in zip(by_group, groups, strict=True))

        disadvantage = severity * sum_group_effects(self.disadvantages)
        features = (
            rng.normal(size=(row_count, _FEATURE_COUNT))
            if latent_features is None
            else latent_features.copy()
        )
        features[:, :2] -= 0.7 * disadvantage[:, None]
        proxies = sum_group_effects(self.proxy_means) + rng.normal(size=(row_count, _PROXY_COUNT))
        area = (sum_group_effects(self.area_odds) + rng.gumbel(size=(row_count, _AREA_COUNT))).argmax(axis=1)
        log_odds = (
            features @ self.effects
            + 0.5 * features[:, 2] * (features[:, 3] > 0)
            - self.direct_bias * disadvantage
        )

        table = pd.DataFrame(np.hstack([features, proxies]).round(3)).add_prefix("x")
        table["area"] = pd.Categorical.from_codes(area, [f"area {index}" for index in range(_AREA_COUNT)])
        for name, group in zip("gh", groups, strict=False):
            table[name] = pd.Categorical.from_codes(group, list("ABCDEF"))
        return table, expit(log_odds + self._intercept)

    @property
    def _intercept(self):
        """Approximately yields `base_rate`, by the probit approximation to a logistic mean."""
        mean_disadvantage = sum(map(np.dot, self.group_shares, self.disadvantages, strict=False))
        scale = np.sqrt(1 + (self.effects @ self.effects + 0.6) * np.pi / 8)
        offset = (0.7 * self.effects[:2].sum() + self.direct_bias) * mean_disadvantage
        return scale * np.log(self.base_rate / (1 - self.base_rate)) + offset

    def sample_membership(self, rng, row_count, tracts):
        """Calibrated probabilities from a tract and a surname, the true groups, and each row's tract."""
        tract = rng.integers(len(tracts), size=row_count)
        surname = rng.normal(0, 1.5, (row_count, tracts.shape[1]))
        probabilities = softmax(np.log(self.group_shares[0]) + tracts[tract] + surname, axis=1)
        group = (np.log(probabilities) + rng.gumbel(size=probabilities.shape)).argmax(axis=1)
        return probabilities, group, tract
