"""The sentences (`describe_*`) and tables of text (`format_*_table`) of a search's summary and page."""

import math

import pandas as pd

from ..classifiers.columns import describe_hidden_columns
from ..fairness.goal import BALANCED_ACCURACY
from ..fairness.verdict import NOT_MET, Verdict, compute_verdict
from ..groups import MIN_DISCLOSURE_COUNT
from ..repair.methods import REPAIR_METHODS
from ..search.estimator import OrbisSearch
from ..search.summary import describe_paired_comparison, describe_repair_caveat
from .audit_summary import describe_unguarded_violation
from .formatting import (
    MODEL_TITLES,
    TextBlock,
    format_amount,
    format_balanced_accuracy,
    format_blocks,
    format_count,
    format_interval,
    format_labels,
    format_list,
    format_number,
    format_table,
    get_unfair_bounds,
)
from .results import SearchResults

MAX_LISTED_GROUPS, _MAX_LISTED_ITEMS = 40, 3
_MAX_AUC_LOSS = 0.05
SUPPRESSED_TEXT = f"under {MIN_DISCLOSURE_COUNT} people"
_LEARNER_DESCRIPTIONS = {
    "Logistic": "logistic regression",
    "LinearSVM": "linear SVM",
    "Boosting": "gradient boosting",
    "MLP": "neural network",
    "Average": "average of learners",
}
_OTHER_REPAIR_DESCRIPTIONS = {
    "none": "no repair",
    "undersample": "rows dropped",
    "parity": "parity rule",
    "drop": "a proxy left out",
}


def format_search_summary(results: SearchResults) -> str:
    """Format the text that the `search` command prints."""
    verdict = [f"Verdict: {results.verdict}", *list_headline(results), describe_verdict_rows(results)]
    measures = format_models_table(results)
    model_names = [f"{title}: {name}." for title, name in measures.iloc[0, 1:].items()]  # too wide for cells
    blocks: list[TextBlock] = [verdict, model_names, measures.iloc[1:]]
    if "unmitigated" in results.audits:
        blocks.append(format_rates_table(results.by_group.query("kind == 'attribute' or loses")))
    if len(results.rules):
        blocks.append(format_rules_table(results))
    if results.search.alternatives_ is not None:
        blocks += [["Alternatives, cross-validated:"], format_alternatives_table(results)]
    if results.beside is not None:
        blocks += [describe_comparison(results), format_gains_table(results)]
    if results.by_period is not None:
        blocks.append(format_periods_table(results))
    notes = [
        describe_cutoffs(results),
        describe_calibration(results),
        describe_protected_inputs(results),
        *describe_columns(results),
        describe_repair_caveat(results.search.best_.repair),
        *list_search_notes(results),
    ]
    return format_blocks(*blocks, notes)


def list_headline(results: SearchResults) -> list[str]:
    """State the deciding comparison, the limitations, the selection rate and the performance loss."""
    loss = f", and gives up {results.given_up:.3f} of {results.goal.performance.inline_title}"
    rate = (
        f"The model selects {results.selection_rate:.1%} of the held-out rows{'' if results.costs else loss}."
    )
    verdict = [describe_deciding_result(results.joined), *results.joined.list_limitations()]
    return [*verdict, rate, *list_tradeoffs(results), *describe_one_sided(results.search)]


def describe_one_sided(search: OrbisSearch) -> list[str]:
    return [
        f"The protection by {entry['feature']} is one-sided: "
        f"“{format_labels(entry['reference_group'])}” may have the lower rate."
        for entry in search.protected_attributes
        if entry.get("one_sided")
    ]


def list_tradeoffs(results: SearchResults) -> list[str]:
    """State whether an alternative was found, the cost, the groups that lose, and a large loss of AUC."""
    summary = results.search.summary_
    sentences = summary.describe_reference()[:1] if summary.alternative_found is not None else []
    if costs := results.costs:
        texts = {role: "{} ({} per row)".format(*map(format_amount, costs[role].values())) for role in costs}
        others = [f"{texts[role]} for the {role} model" for role in texts if role != "winner"]
        comparison = f", against {format_list(others)}" if others else ""
        rows = f"the {results.held_out.y.count():,} held-out rows with an outcome"
        sentences.append(f"On {rows}, the model's wrong decisions cost {texts['winner']}{comparison}.")
    if len(losers := results.by_group.query("loses").sort_values(["kind", "change"])):
        template = "“{group}” falls from {unmitigated_rate:.1%} to {model_rate:.1%}"
        items = [template.format_map(row) for row in losers[:_MAX_LISTED_ITEMS].to_dict("records")]
        subject = "1 group loses" if len(losers) == 1 else f"{len(losers):,} groups lose"
        sentences.append(f"{subject} favorable decisions against the unmitigated model: {'; '.join(items)}.")
    return list(filter(None, [*sentences, describe_ranking_loss(results)]))


def describe_model(search: OrbisSearch, candidate: pd.Series) -> str:
    """Name the learner and the repair of a row of `frontier_`. An ensemble is named by its members."""
    hyperparameters = search.trials_.hyperparameters[search.trials_.trial == candidate.trial].iloc[-1]
    members = hyperparameters.get("members", candidate.learner).split(" + ")
    learners = [_LEARNER_DESCRIPTIONS.get(name, name) for name in members]
    learner = learners[0] if len(learners) == 1 else f"average of {format_list(learners)}"
    repairs = {name: method.description for name, method in REPAIR_METHODS.items()}
    return f"{learner}, {(repairs | _OTHER_REPAIR_DESCRIPTIONS).get(candidate.repair, candidate.repair)}"


def describe_deciding_result(verdict: Verdict) -> str:
    """State the deciding comparison, its one-sided bound, and the requirement."""
    result, constraint = verdict.deciding_result, verdict.goal.constraint
    requirement = f"The requirement is {constraint.requirement}."
    if math.isnan(result.estimate):
        return f"{verdict.describe_evidence()} {requirement}"
    disparity = constraint.describe_disparity(result.lowest, result.highest, result.estimate, result.rate)
    estimator = f", by the {result.estimator} estimate" if result.estimator else ""
    return f"The group {disparity}{estimator}. {_describe_bound(verdict)} {requirement}"


def _describe_bound(verdict: Verdict) -> str:
    """State the pessimistic confidence bound, or the optimistic one if the constraint is violated."""
    constraint, result = verdict.goal.constraint, verdict.deciding_result
    confidence, measure = f"With {verdict.goal.confidence * 100:g}% confidence", constraint.measure_name
    if result.verdict == NOT_MET:
        best = max(result.low, result.high, key=constraint.to_fairness)
        return f"{confidence}, the worst {measure} is no better than {best:.3f}."
    bounds = [bound for row in verdict.guarded_results for bound in (row.low, row.high)]
    worst = min((bound for bound in bounds if not math.isnan(bound)), key=constraint.to_fairness)
    return f"{confidence}, no {measure} between groups that are judged is worse than {worst:.3f}."


def _count_rows(verdict: Verdict) -> int:
    return round(verdict.selection_counts.counts.rows.sum())


def describe_verdict_rows(results: SearchResults) -> str:
    """State which rows the verdict is based on."""
    cross_validated = results.search.cross_validated_
    search_count, held_out_count = _count_rows(cross_validated), len(results.held_out.y)
    held_out = f"{held_out_count:,} rows that the search never saw: the held-out rows."
    if results.joined is cross_validated:
        return f"The verdict is from {search_count:,} cross-validated rows. Held-out ones cannot overturn it."
    if _count_rows(results.joined) < search_count + held_out_count:
        return f"The verdict is from {held_out}"
    return (
        f"The verdict counts {search_count:,} cross-validated rows, which alone say "
        f"“{cross_validated.status}”, together with {held_out}"
    )


def describe_comparison(results: SearchResults) -> list[str]:
    """State how the winner compares with the reference model."""
    assert results.beside is not None
    rows = "cross-validated" if results.held_out.incumbent is None else "held-out"
    reference = f"{results.reference_name} on the {rows} rows"
    return describe_paired_comparison(
        results.search.summary_.verdict, results.beside, reference, results.is_reference_measurable
    )


def describe_protected_inputs(results: SearchResults) -> str:
    """State whether the model reads protected information, and list its strongest proxies."""
    search = results.search
    leaking = [str(name) for name, reason in search.kept_features_.items() if reason.startswith("gives ")]
    proxy_lists = [
        f"for {attribute}: " + ", ".join(f"{proxy.column} (AUC {proxy.auc:.2f})" for proxy in proxies)
        for attribute, proxies in results.proxies.items()
        if proxies
    ]
    if not search.redact:
        claim = "reads the protected columns"
    elif leaking:
        claim = f"reads protected information, through {format_list(leaking)}"
    elif proxy_lists:
        claim = "reads no protected column, but it reads proxies"
    else:
        claim = "reads no protected column, and none that it reads was found to reveal a group alone"
    return f"The model {claim}." + (f" Strongest proxies {'; '.join(proxy_lists)}." if proxy_lists else "")


def describe_columns(results: SearchResults) -> list[str]:
    """Name the hidden, kept and monotone columns."""
    search = results.search
    sentences = describe_hidden_columns(search.hidden_features_, search.kept_features_)
    for direction, verb in (1, "lowers"), (-1, "raises"):
        if names := [str(name) for name, sign in results.monotone.items() if sign == direction]:
            sentences.append(f"A higher value of {format_list(names, 'or')} never {verb} anyone's score.")
    return sentences + search.summary_.describe_monotone_conflict()


def list_search_notes(results: SearchResults) -> list[str]:
    """List what the verdict does not cover, what reduces the effective sample size, and unfinished trials."""
    search, held_out, result = results.search, results.held_out, results.audits["winner"]
    pooled_counts = search.summary_.verdict.selection_counts.merge_counts(result.evidence.selection_counts)
    pooled = compute_verdict(results.goal, pooled_counts)
    notes = pooled.list_notes()
    if notes and (row_count := _count_rows(pooled)) < len(results.train[1]) + len(held_out.y):
        notes.append(f"That is among the {row_count:,} rows that were cross-validated or held out.")
    if row_count := search.summary_.duplicate_count + held_out.duplicate_count:
        notes.append(f"Duplicate records count as no further evidence: {format_count(row_count, 'row')}.")
    if (person_codes := held_out.population.people) is not None:
        person_count = len(pd.unique(person_codes))
        notes.append(f"Bounds and intervals count people, of whom the held-out rows have {person_count:,}.")
    if excluded_count := held_out.excluded_count:
        notes.append(f"Left out, as duplicates of training rows: {format_count(excluded_count, 'test row')}.")
    if held_out.population.weights is not None:
        notes.append(
            f"Rates and scores are weighted. The {len(held_out.y):,} held-out rows are as much evidence as "
            f"{held_out.population.counts.effective_rows:,.0f} effective rows of equal weight."
        )
    if search.stopped_:
        cause = "was interrupted" if search.stopped_ == "interrupted" else "reached its time limit"
        notes.append(f"The search {cause}; this is the best model up to then.")
    if failed_count := search.trials_.status.isin(["failed", "timeout"]).sum():
        notes.append(f"{failed_count} of {len(search.trials_)} trials failed or timed out.")
    return describe_unguarded_violation(result) + notes


def describe_cutoffs(results: SearchResults) -> str:
    """State the selection rates at which the held-out estimate meets the requirement."""
    table, constraint = results.cutoffs.dropna(subset="estimate"), results.goal.constraint
    if table.empty:
        return ""
    is_met = constraint.to_fairness(table.estimate) >= constraint.min_fairness
    runs = table.favorable_rate[is_met].groupby((~is_met).cumsum()[is_met]).agg(["min", "max"])[::-1]
    ranges = [" to ".join(dict.fromkeys([f"{low:.0%}", f"{high:.0%}"])) for low, high in runs.to_numpy()]
    if 0 < len(ranges) <= _MAX_LISTED_ITEMS:
        extent = f"where {format_list(ranges, 'or')} are selected"
    else:
        extent = f"at {is_met.sum()} of {format_count(len(table), 'cut-off')}"
    measure = constraint.measure_name
    return f"Across the score's cut-offs, the held-out {measure} meets the requirement {extent}."


def describe_ranking_loss(results: SearchResults) -> str:
    """Warn if the winner's AUC is far below the unmitigated model's."""
    auc = {role: metrics["auc"] for role, metrics in results.ranking.items()}
    if not auc.get("unmitigated", math.nan) - auc["winner"] > _MAX_AUC_LOSS:
        return ""
    return (
        f"The chosen model ranks people much less well than the unmitigated one (AUC {auc['winner']:.3f} "
        f"against {auc['unmitigated']:.3f}). Use its decisions, but not its scores or probabilities as a "
        "measure of each person."
    )


def describe_calibration(results: SearchResults) -> str:
    """Name the group with the largest calibration error relative to the width of its interval."""
    if results.calibration is None or (groups := results.calibration.query("bin == 0").dropna()).empty:
        return ""
    worst = groups.loc[((groups.predicted - groups.observed).abs() / (groups.high - groups.low)).idxmax()]
    if worst.low <= worst.predicted <= worst.high:
        return "In every group, the predicted share of favorable outcomes is within chance of the observed."
    return (
        f"Calibration is most clearly off for “{worst.group}”: {worst.predicted:.1%} favorable outcomes "
        f"predicted, {worst.observed:.1%} observed."
    )


def format_models_table(results: SearchResults) -> pd.DataFrame:
    """Tabulate the held-out measures, with a column for each model."""
    goal, search, columns = results.goal, results.search, {}
    scope = " (eligible rows)" if search.policy_.eligibility else ""
    for role, result in results.audits.items():
        cells = {"Model": describe_model(search, search.frontier_[search.frontier_[role]].iloc[0])}
        for row in result.evidence.guarded_results:
            title = f"{goal.constraint.measure_name.capitalize()}: {row.title}"
            cells[title] = format_interval(row.estimate, row.low, row.high)
        cells["Favorable decisions"] = f"{result.overall['favorable_rate']:.1%}"
        if result.has_outcomes:
            cells["Balanced accuracy"] = format_balanced_accuracy(result)
            if goal.performance.title != BALANCED_ACCURACY.title:
                cells[goal.performance.title] = format_number(results.performance[role])
            if costs := results.costs.get(role):
                cells["Cost of wrong decisions"], cells["Cost per row"] = map(format_amount, costs.values())
            auc, ks, precision, lift = results.ranking[role].values()
            cells[f"AUC; KS{scope}"] = f"{format_number(auc)}; {format_number(ks)}"
            cells[f"Precision; lift{scope}"] = (
                f"{format_number(precision, '.1%')}; {format_number(lift, '.2f')}"
            )
        columns[MODEL_TITLES[role]] = cells
    return pd.DataFrame(columns).fillna("undefined").rename_axis("Held-out rows").reset_index()


def format_rates_table(by_group: pd.DataFrame) -> pd.DataFrame:
    """Tabulate each group's favorable rate before and after."""
    groups = select_largest_groups(by_group, "rows")
    changes = [
        f"{100 * row.change:+.1f} points{', loses' if row.loses else ''}" for row in groups.itertuples()
    ]
    rates = {"Unmitigated": "{unmitigated_rate:.1%}", "Chosen model": "{model_rate:.1%}"}
    return format_table(groups, {"Favorable rate": "{group}", "Rows": "{rows:,}", **rates}).assign(
        Change=changes
    )


def format_rules_table(results: SearchResults) -> pd.DataFrame:
    ratio = {"Lowest group": "{lowest}", "Impact ratio": "{impact_ratio:.3f} ({low:.3f} to {high:.3f})"}
    return format_table(results.rules, {"Eligibility rule": "{rule}", "Pass": "{pass_rate:.1%}", **ratio})


def format_alternatives_table(results: SearchResults) -> pd.DataFrame:
    assert results.search.alternatives_ is not None
    goal, table = results.goal, results.search.alternatives_
    table = table.assign(
        model=table.is_selected.map({True: "Chosen: ", False: ""})
        + table.model.str.replace(
            r" at imbalance level (\S+) and bias level (\S+)", r" (levels \1, \2)", regex=True
        ),
        measure=goal.constraint.to_measure(table.fairness),
    )
    templates = {
        "Model": "{model}",
        f"Worst {goal.constraint.measure_name}": "{measure:.3f}",
        goal.performance.title: "{performance:.3f}",
        "AUC": "{roc_auc:.3f}",
        "Decisions changed": "{changed_share:.1%}",
    }
    return format_table(table, templates, "-")


def format_reference_table(results: SearchResults) -> pd.DataFrame:
    """Tabulate the winner against the reference model, with the paired interval of each difference."""
    assert results.beside is not None
    goal, rows = results.goal, []
    titles = {
        "fairness": f"Worst {goal.constraint.measure_name}",
        "performance": goal.performance.title,
        "precision": "Precision",
        "favorable_rate": "Share selected",
    }
    if not results.is_reference_measurable:
        del titles["performance"]
    if not results.precision_is_comparable:
        del titles["precision"]
    for name, title in titles.items():
        row = results.beside.measures.loc[name]
        to_measure = goal.constraint.to_measure if name == "fairness" else float
        reference, winner = to_measure(row.incumbent), to_measure(row.model)
        low, high = sorted(to_measure(bound) - to_measure(0) for bound in (row.low, row.high))
        difference = format_interval(winner - reference, low, high, "+.3f")
        rows.append([title, format_number(reference), format_number(winner), difference])
    model_titles = results.reference_name.capitalize(), MODEL_TITLES["winner"]
    return pd.DataFrame(rows, columns=["", *model_titles, "Difference (95% interval)"])


def format_gains_table(results: SearchResults) -> pd.DataFrame:
    """Tabulate the fraction of each group that gains or loses the favorable decision."""
    assert results.beside is not None
    reference = results.reference_name.capitalize()
    rates = {reference: "{incumbent_rate:.1%}", "Chosen model": "{model_rate:.1%}"}
    templates = {"Group": "{group}", "Rows": "{rows:,}", **rates, "Gain": "{gain:.1%}", "Lose": "{lose:.1%}"}
    return format_table(select_largest_groups(results.beside.by_group, "rows"), templates, SUPPRESSED_TEXT)


def format_periods_table(results: SearchResults) -> pd.DataFrame:
    assert results.by_period is not None
    goal, periods = results.goal, results.by_period
    templates = {
        "Period": "{period}",
        "Rows": "{rows:,} {role}",
        "Selected": "{favorable_rate:.1%}",
        goal.performance.title: "{performance:.3f}",
        f"Worst {goal.constraint.measure_name}": "{estimate:.3f}",
        "No worse than": "{bound:.3f}",
    }
    roles = periods.held_out.map({True: "held out", False: "searched"})
    return format_table(periods.assign(role=roles, bound=get_unfair_bounds(goal, periods)), templates)


def select_largest_groups(groups: pd.DataFrame, size_column: str) -> pd.DataFrame:
    """Select the largest groups, preserving their order."""
    return groups[groups[size_column].rank(method="first", ascending=False) <= MAX_LISTED_GROUPS]
