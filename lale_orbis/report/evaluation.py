"""`evaluate`: test a fitted search on held-out rows, and present the result as text, JSON or HTML."""

import json
from dataclasses import asdict
from html import escape
from typing import Any

import pandas as pd

from ..checks import ColumnChecks
from ..search.estimator import OrbisSearch
from ..utils.schemas import convert_to_json, get_parameter_schemas
from ..utils.validation import convert_to_frame, convert_to_series
from .results import SearchResults
from .search_summary import format_search_summary, list_headline
from .splitting import validate_held_out_rows

_REPORTED_ATTRIBUTES = ["selection_rate", "given_up", "costs", "by_group", "by_period", "rules", "monotone"]
_REPORTED_ATTRIBUTES += ["estimates_group_membership", "wrong_decisions", "cutoffs", "calibration"]
_UNREPORTED_PARAMETERS = ("estimator", "journal", "scheduler", "progress")


class Evaluation(SearchResults):
    """The result of `evaluate`. A notebook displays it as the report.

    Parameters
    ----------
    search, train, held_out, checks
        The fitted search, its training features and labels, the validated test rows, and any column checks.
    """

    def summary(self) -> str:
        """Return the text that the `search` command prints."""
        return format_search_summary(self)

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of results.json. An undefined value and an open end of a range are None."""
        search, frontier, joined = self.search, self.search.frontier_, self.joined
        counts, comparison = joined.selection_counts.counts, self.beside
        results = {
            "verdict": self.verdict,
            "headline": " ".join(list_headline(self)),
            "limits": joined.list_limitations(),
            **{name: getattr(self, name) for name in _REPORTED_ATTRIBUTES},
            "joined": {
                "rows": round(counts.rows.sum()),
                "effective_rows": counts.effective_rows,
                "one_sided_confidence": joined.goal.confidence,
                "comparisons": list(map(asdict, joined.guarded_results)),
                "too_small": joined.small_group_names,
                "rows_needed": joined.rows_needed,
                "sample_size": joined.sample_size._asdict(),
            },
            "search_verdict": search.verdict_,
            "beats_chance": search.beats_chance_,
            "stopped": search.stopped_,
            "groups_are_estimated": counts.is_estimated,
            "held_out": {
                role: result.to_dict() | {"performance": self.performance[role]} | self.ranking[role]
                for role, result in self.audits.items()
            },
            "cross_validated": {
                role: next(iter(frontier[frontier[role]].to_dict("records")), None)
                for role in ("winner", "unmitigated", "without_parity")
            },
            "beside": comparison
            and {
                "rival": self.reference_name,
                "held_out": self.held_out.incumbent is not None,
                "measures": comparison.measures.to_dict("index"),
                "by_group": comparison.by_group,
                "unproven": comparison.unlabeled_share,
                "precision_is_comparable": self.precision_is_comparable,
            },
            "alternatives": search.alternatives_,
            "alternative_found": search.alternative_found_,
            "reasons": self.explanations.reasons,
            "drivers": self.explanations.drivers,
            "features": search.features_,
            "hidden_features": search.hidden_features_,
            "kept_features": search.kept_features_,
            "proxies": {attribute: list(map(asdict, proxies)) for attribute, proxies in self.proxies.items()},
            "reliance": self.reliance.to_dict(),
            "sizes": self.sizes.reset_index(),
            "checks": self.checks and asdict(self.checks),
            "settings": {
                name: convert_to_json(getattr(search, name))
                for name in get_parameter_schemas("search")
                if name not in _UNREPORTED_PARAMETERS
            },
            "held_out_rows_without_outcome": self.held_out.population.counts.rows_without_outcome,
            "held_out_copies": self.held_out.duplicate_count,
            "copies_of_training_rows": self.held_out.excluded_count,
            **self.provenance,
        }
        # The round trip replaces NaN and infinity by None.
        return json.loads(json.dumps(results, default=_serialize_value), parse_constant=lambda _: None)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        from .pages import search_page

        # The frame isolates the page from the notebook's styles and its rendering of mathematics.
        page = escape(search_page(self))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:48em;border:0"></iframe>'


def _serialize_value(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        return value.to_dict("records")
    return value.item() if hasattr(value, "item") else repr(value)


def evaluate(
    search: OrbisSearch,
    X_train: Any,
    y_train: Any,
    X_test: Any,
    y_test: Any,
    *,
    sample_weight: Any = None,
    sample_costs: Any = None,
    people: Any = None,
    time: Any = None,
    incumbent: Any = None,
    checks: ColumnChecks | None = None,
) -> Evaluation:
    """Evaluate a fitted search on held-out rows, without refitting.

    Parameters
    ----------
    search : OrbisSearch
        A search that was fitted on the training rows.
    X_train, y_train : table and column
        Those rows. Labels may be missing.
    X_test, y_test : table and column
        The held-out rows. Labels may be missing. Duplicates of training rows are excluded.
    sample_weight, sample_costs, people, time, incumbent : column, optional
        As in `OrbisSearch.fit`, but for the held-out rows.
    checks : ColumnChecks, optional
        The result of `checks.check_columns`, to include in the report.

    Returns
    -------
    Evaluation

    Examples
    --------
    >>> from lale_orbis import datasets, fair_stratified_train_test_split
    >>> X, y, info = datasets.make_loans(3000)
    >>> X_train, X_test, y_train, y_test = fair_stratified_train_test_split(X, y, **info, random_state=0)
    >>> search = OrbisSearch(**info, max_evals=4, random_state=0).fit(X_train, y_train)
    >>> evaluate(search, X_train, y_train, X_test, y_test).ranking["winner"]["auc"] > 0.8
    True
    """
    if not hasattr(search, "best_estimator_"):
        raise ValueError(
            f"search must be a fitted OrbisSearch, got {type(search).__name__} without best_estimator_. "
            "Fit a search on the training rows, or use audit for another model."
        )
    train = convert_to_frame(X_train), convert_to_series(y_train, X_train, "y_train", require_complete=False)
    columns = {"sample_weight": sample_weight, "sample_costs": sample_costs, "people": people}
    held_out = validate_held_out_rows(search, train, X_test, y_test, time, incumbent, **columns)
    return Evaluation(search, train, held_out, checks)
