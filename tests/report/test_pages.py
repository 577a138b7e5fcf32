import shutil
from copy import copy

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from lale_orbis import Logistic, OrbisSampler, OrbisSearch, Prepare, audit, report
from lale_orbis.report.charts import wrap_label

BROWSER_ARGUMENTS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
METHODS = pd.DataFrame(
    {
        "method": ["search", "smote", "lfr"],
        "title": ["OrbisSearch", "SMOTE", "LFR"],
        "status": ["ok", "ok", "failed"],
        "balanced_accuracy": [0.7, 0.8, np.nan],
        "disparate_impact": [0.9, 0.5, np.nan],
        "bound": [0.85, 0.4, np.nan],
        "verdict": ["met", "not met", np.nan],
        "seconds": [2, 1, np.nan],
        "reads_protected": False,
        "randomized": False,
        "uses_learner": True,
        "reason": ["", "", "<script>alert(1)</script>"],
    }
)


@pytest.fixture(scope="module")
def page(evaluation):
    return report.search_page(evaluation, {"Data": "<b>.csv"})


def test_pages_render_in_browser_without_requests(evaluation, page, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    pages = [
        (page, 7),
        (report.audit_page(evaluation.audits["winner"]), 3),
        (report.comparison_page(METHODS), 1),
    ]
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=BROWSER_ARGUMENTS)
        tab, requests, errors = browser.new_page(offline=True), [], []
        tab.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            tab.on(event, lambda error: errors.append(error))
        for html, n_charts in pages:
            file = tmp_path / f"{n_charts}.html"
            file.write_text(html, encoding="utf-8")
            requests.clear()
            tab.goto(file.as_uri())
            assert requests == [file.as_uri()] and errors == []
            assert tab.locator("script").count() == 0 and "<script>alert(1)</script>" in tab.inner_text(
                "body"
            )
            charts = tab.locator("figure > svg").all()
            assert len(charts) == n_charts
            for chart in charts:
                size = chart.evaluate("svg => [svg.getBBox().width, svg.getBoundingClientRect().height]")
                assert size[0] > 500 and size[1] > 80 and chart.locator("text").count() > 4
                assert chart.locator("[style*='#1d5fa8']").count() > 0  # the data's own color
            assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
        browser.close()


def test_page_names_outcome_and_reference_groups(page):
    assert "is “approved”, which counts as favorable" in page and "age: 25 or more" in page


def test_page_has_banner_date_and_signature_field(evaluation, page):
    banner = page.partition('<div class="verdict ')[2].partition("</dl>")[0]
    assert f"Share selected</dt><dd>{evaluation.selection_rate:.1%}" in banner
    assert f"given up</dt><dd>{evaluation.given_up:.3f}" in banner
    assert "too small to judge</dt><dd>None" in banner and "group membership</dt><dd>Yes" in banner
    assert f"this report of {evaluation.provenance['date']}" in page and "Signature" in page


def test_banner_shows_a_large_loss_of_auc(evaluation):
    degraded = copy(evaluation)
    ranking = {
        role: evaluation.ranking[role] | {"auc": auc}
        for role, auc in [("unmitigated", 0.787), ("winner", 0.601)]
    }
    vars(degraded)["ranking"] = ranking
    banner = report.search_page(degraded).partition('<div class="verdict ')[2].partition("<h2>")[0]
    assert "0.601 against 0.787" in banner and "0.601 against 0.787" in degraded.to_dict()["headline"]


def test_wrapped_label_keeps_each_attribute():
    race = "race=" + "a very long answer " * 9
    first, second = (wrap_label(f"{race}{number}, sex=Female") for number in (1, 2))
    assert first != second and first.endswith("sex=Female") and first.count("\n") <= 2


def test_column_names_are_escaped_in_charts(page):
    assert ">$x$ \\frac{$</text>" in page and ">=1+1 収入</text>" in page
    assert "<script" not in page and "<b>.csv" not in page and "complian" not in page.lower()


def test_parity_rule_is_reported_with_its_alternative(evaluation, page):
    frontier = evaluation.search.frontier_
    assert evaluation.search.best_.repair == "parity"
    section = page.partition("Does it estimate group membership?")[2].partition("<h2>")[0]
    assert "Yes." in section and f"{frontier.performance[frontier.without_parity].item():.3f}" in section


def test_page_is_independent_of_matplotlib_settings(evaluation):
    result = evaluation.audits["winner"]
    expected = report.audit_page(result)
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30, "axes.facecolor": "black"}):
        before = dict(dict.items(matplotlib.rcParams))
        assert report.audit_page(result) == expected
        assert dict(dict.items(matplotlib.rcParams)) == before


def test_tiny_group_is_suppressed():
    X = pd.DataFrame({"town": ["big"] * 100 + ["bigger"] * 200 + ["lonely"]})
    page = report.audit_page(
        audit(X, X.index % 2, favorable_labels=[1], protected_attributes=[{"feature": "town"}])
    )
    assert "<th>town=big</th>" in page and "<th>town=lonely</th>" not in page and "lonely</text>" not in page


def test_undefined_results_render():
    X = pd.DataFrame({"sex": ["f", "m"] * 50})
    result = audit(
        X, X.index % 2, 0 * X.index, favorable_labels=[1], protected_attributes=[{"feature": "sex"}]
    )
    assert "is undefined, since 0 of 100 rows are favorable" in report.audit_page(result)
    assert "No method met" in report.comparison_page(METHODS.tail(1))


def test_plots_draw_data_on_given_axes(evaluation):
    search, result = evaluation.search, evaluation.audits["winner"]

    def draw_plot(plot, data, **options):
        ax = Figure().add_subplot()
        assert plot(data, ax, **options) is ax
        return ax

    ax = draw_plot(report.plot_rates, result)
    rates = result.by_group.set_index("group").favorable_rate
    names = [label.get_text().replace("\n", " ") for label in ax.get_yticklabels()]
    assert len(names) == 4 and [bar.get_width() for bar in ax.patches] == rates[names].tolist()

    lines = {line.get_label(): line.get_xydata() for line in draw_plot(report.plot_frontier, search).lines}
    assert lines["Chosen model"].tolist() == [[search.best_.fairness, search.best_.performance]]
    assert [search.best_.bound, search.best_.fairness] in [
        points[:2, 0].tolist() for points in lines.values()
    ]
    assert (
        len(lines["Trials"]) == search.trials_.performance.count() > 1 and lines["Required: 0.8"][0, 0] == 0.8
    )

    curve = draw_plot(report.plot_cutoffs, evaluation).lines[0].get_xydata()
    assert (curve == evaluation.cutoffs[["favorable_rate", "estimate"]].to_numpy()).all()
    assert curve[:, 1].max() <= 1

    info = {"favorable_labels": search.favorable_labels, "protected_attributes": search.protected_attributes}
    sizes = OrbisSampler(**info).fit(*evaluation.train).sizes_
    assert sorted(bar.get_width() for bar in draw_plot(report.plot_sizes, sizes).patches) == sorted(
        sizes.to_numpy().ravel()
    )


def test_plot_rates_selects_extreme_groups():
    X = pd.DataFrame({"town": np.repeat(np.arange(40), 50)})
    result = audit(
        X, X.index % 50 <= X.town, favorable_labels=[True], protected_attributes=[{"feature": "town"}]
    )
    ax = report.plot_rates(result, Figure().add_subplot(), max_groups=4)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["town=39", "town=38", "town=1", "town=0"]


def test_evaluation_renders_in_notebook(evaluation):
    assert evaluation._repr_html_().startswith("<iframe sandbox") and evaluation.verdict in repr(evaluation)


def test_relabeled_winner_is_reported_on_page_and_in_summary(loan_table, unseen_loans):
    X, y, info = loan_table
    search = OrbisSearch(Prepare >> Logistic, **info, max_evals=2, n_jobs=1, random_state=0).fit(X, y)
    evaluation = report.evaluate(search, X, y, *(part[:1000] for part in unseen_loans))
    assert search.best_.repair == "relabel" and not evaluation.estimates_group_membership
    page = report.search_page(evaluation)
    section = page.partition("Does it estimate group membership?")[2].partition("<h2>")[0]
    assert "No." in section and "reads no protected column" in section
    for text in section, evaluation.summary():
        assert "knowledge of the groups" in " ".join(text.split()) and "correlate" in text
