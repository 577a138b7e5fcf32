"""Assign each row to a group, which is one combination of the protected attributes' levels."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ..utils.validation import convert_to_frame, format_values
from .attributes import MONITORED, NEITHER, REFERENCE, UNKNOWN, Attribute, check_group_count, encode_attribute

# Below this number of rows, a group's favorable rate is mostly sampling noise.
MIN_GROUP_SIZE = 30


class Membership(NamedTuple):
    """Each row's possible groups and their probabilities, both of shape (rows, levels)."""

    codes: np.ndarray
    probabilities: np.ndarray

    def sample_codes(self) -> np.ndarray:
        """Sample one group for each row. A group that is never sampled gets its most probable row."""
        row_count = len(self.codes)
        draws = np.random.default_rng(0).random((row_count, 1))
        choices = (self.probabilities.cumsum(axis=1)[:, :-1] <= draws).sum(axis=1)
        sampled = self.codes[np.arange(row_count), choices]
        for group in np.flatnonzero(np.bincount(sampled, minlength=self.codes.max() + 1) == 0):
            rows, levels = np.nonzero(self.codes == group)
            sampled[rows[self.probabilities[rows, levels].argmax()]] = group
        return sampled


@dataclass(frozen=True)
class Groups:
    """The protected groups of a table's rows. `len` gives the number of groups."""

    codes: np.ndarray  # Each row's group. With `membership`, a sample from it, for splits and training.
    levels: np.ndarray  # Each group's level of each attribute.
    attributes: list[Attribute]
    membership: Membership | None = None  # Set if an attribute is given as probabilities, and used for rates.

    @classmethod
    def of(cls, X: Any, protected_attributes: Any, pool_others: bool = False) -> Self:
        """Encode the groups of a table.

        Parameters
        ----------
        X : table
            Contains the protected columns.
        protected_attributes : list of dict
            As in Lale's `fairness_info`.
        pool_others : bool, default=False
            Whether all values outside a reference group form one group, as in Lale, rather than one each.

        Returns
        -------
        Groups

        Examples
        --------
        >>> groups = Groups.of({"sex": ["M", "F", "M"]}, [{"feature": "sex"}])
        >>> groups.names, groups.codes.tolist()
        (['sex=F', 'sex=M'], [1, 0, 1])
        """
        frame = convert_to_frame(X)
        if not isinstance(protected_attributes, list | tuple) or not protected_attributes:
            raise ValueError(
                "protected_attributes must be a list such as "
                f"[{{'feature': 'sex', 'reference_group': ['male']}}], got {protected_attributes!r}."
            )
        encoded = [encode_attribute(frame, entry, pool_others) for entry in protected_attributes]
        attributes, columns = [attribute for attribute, _ in encoded], [column for _, column in encoded]
        column_indices = [index for attribute in attributes for index in attribute.column_indices]
        if len(set(column_indices)) < len(column_indices):
            raise ValueError(
                "protected_attributes has several entries for one column. Remove the duplicates."
            )
        match [index for index, column in enumerate(columns) if column.ndim == 2]:
            case []:
                return cls._from_levels(attributes, columns)
            case [index]:
                return cls._from_probabilities(attributes, columns, index)
        raise ValueError("Only one attribute can be given as probabilities. Audit the others separately.")

    @classmethod
    def _from_levels(cls, attributes: list[Attribute], columns: list[np.ndarray]) -> Self:
        """Number the combinations of levels that occur. `columns` has each attribute's level in each row."""
        codes = np.zeros(len(columns[0]), dtype=np.intp)
        levels = np.zeros((1, 0), dtype=np.intp)
        for attribute, column in zip(attributes, columns, strict=True):
            radix = len(attribute.level_names) + 1
            codes *= radix
            codes += column
            codes += 1  # UNKNOWN becomes 0.
            is_present = np.bincount(codes) > 0
            present_codes = np.flatnonzero(is_present)
            check_group_count(len(present_codes), "the protected attributes")
            codes = (np.cumsum(is_present) - 1).take(codes)
            levels = np.column_stack([levels[present_codes // radix], present_codes % radix - 1])
        return cls(codes, levels, attributes)

    @classmethod
    def _from_probabilities(cls, attributes: list[Attribute], columns: list[np.ndarray], index: int) -> Self:
        """Repeat each row once for each level of the probabilities in `columns[index]`."""
        probabilities = columns[index]
        row_count, level_count = probabilities.shape
        is_missing = np.isnan(probabilities).any(axis=1, keepdims=True)
        probabilities = np.where(is_missing, np.eye(level_count)[0], probabilities)
        repeated = [column.repeat(level_count) for column in columns[:index] + columns[index + 1 :]]
        repeated.insert(index, np.where(is_missing, UNKNOWN, np.arange(level_count)).ravel())
        groups = cls._from_levels(attributes, repeated)
        membership = Membership(groups.codes.reshape(row_count, level_count), probabilities)
        return replace(groups, codes=membership.sample_codes(), membership=membership)

    def __len__(self) -> int:
        return len(self.levels)

    @property
    def names(self) -> list[str]:
        """Each group's name, such as "sex=Male, age=under 25"."""
        return [
            ", ".join(map(Attribute.format_level, self.attributes, levels, strict=False))
            for levels in self.levels.tolist()
        ]

    @property
    def column_indices(self) -> list[int]:
        """The indices of the protected columns."""
        return [index for attribute in self.attributes for index in attribute.column_indices]

    @property
    def compared(self) -> np.ndarray:
        """A mask of the groups that have no unknown level and no remainder level."""
        level_counts = [len(attribute.compared_levels) for attribute in self.attributes]
        return np.logical_and.reduce((self.levels >= 0) & (self.levels < level_counts), axis=1)

    def get_roles(self) -> np.ndarray:
        """Return `levels` with every compared level other than REFERENCE mapped to MONITORED."""
        level_counts = [len(attribute.compared_levels) for attribute in self.attributes]
        return np.select(
            [self.levels == UNKNOWN, self.levels >= level_counts, self.levels == REFERENCE],
            [UNKNOWN, NEITHER, REFERENCE],
            MONITORED,
        )

    def encode_intersections(
        self, favorable: np.ndarray, has_outcome: np.ndarray | None = None
    ) -> np.ndarray:
        """Return each row's (group, class) intersection as `2 * group + class`: ORBIS's diaeresis label.

        The rows where `has_outcome` is false get separate codes, above all others.
        """
        codes = 2 * self.codes + favorable
        return codes if has_outcome is None else codes + 2 * len(self) * ~has_outcome

    def take(self, rows: np.ndarray) -> Self:
        """Return the groups of the `rows`, which are indices or a mask. Every group keeps its code."""
        membership = self.membership and Membership(*(array[rows] for array in self.membership))
        return replace(self, codes=self.codes[rows], membership=membership)

    def merge_with(self, other: Groups) -> tuple[Groups, np.ndarray, np.ndarray]:
        """Return the union of two tables' groups, matched by name, and the new codes of each table's."""
        attributes, columns = [], []
        for index, pair in enumerate(zip(self.attributes, other.attributes, strict=True)):
            compared = [
                attribute.level_names[level] for attribute in pair for level in attribute.compared_levels
            ]
            remainder = [attribute.level_names[-1] for attribute in pair if attribute.has_remainder][:1]
            names = [*dict.fromkeys(compared), *remainder]
            attributes.append(replace(pair[0], level_names=names, has_remainder=bool(remainder)))
            renumbered = [
                np.array([*map(names.index, attribute.level_names), UNKNOWN])[groups.levels[:, index]]
                for attribute, groups in zip(pair, (self, other), strict=True)
            ]
            columns.append(np.concatenate(renumbered))
        union = self._from_levels(attributes, columns)
        return union, union.codes[: len(self)], union.codes[len(self) :]

    def combine_attributes(self, combine: str) -> Self:
        """Merge the attributes into one, whose reference group is the "and" or the "or" of theirs."""
        if combine == "keep_separate" or len(self.attributes) == 1:
            return self
        if names := [attribute.name for attribute in self.attributes if not attribute.has_reference]:
            raise ValueError(
                f"combine={combine!r} needs a reference_group for {format_values(names)}. "
                "Specify one, or use combine='keep_separate'."
            )
        # As in three-valued logic, one dominant role determines the result even if others are unknown.
        dominant, neutral = (MONITORED, REFERENCE) if combine == "and" else (REFERENCE, MONITORED)
        roles = self.get_roles()
        combined_roles = np.select(
            [(roles == dominant).any(1), (roles == neutral).all(1), (roles == UNKNOWN).any(1)],
            [dominant, neutral, UNKNOWN],
            NEITHER,
        )
        name = f" {combine} ".join(attribute.name for attribute in self.attributes)
        is_one_sided = all(attribute.is_one_sided for attribute in self.attributes)
        attribute = Attribute(name, (-1,), ["other", "reference", "neither"], True, True, is_one_sided)
        return self._from_levels([attribute], [combined_roles[self.codes]])
