"""Table 1, the datasets' imbalance and bias, and Figure 2, the sizes that each kind of repair leads to."""

import numpy as np
import pandas as pd

from experiments.runner import Job, Rows
from lale_orbis import metrics, repair_sizes
from lale_orbis.groups import compute_favorable_mask

from . import plots
from .protocol import load_dataset
from .study import Study, main
from .tables import read_published

EXAMPLE = np.array([[200, 100], [200, 500]])  # [group, class]; 1 is privileged, and favorable


def describe_dataset(_: None, job: Job) -> Rows:
    X, y, info = load_dataset(str(job["dataset"]))
    classes = np.bincount(compute_favorable_mask(y, info["favorable_labels"]))
    return [
        {
            "rows": len(X),
            "ci": classes.min() / classes.max(),
            "di": metrics.disparate_impact_score(X, y, **info),
        }
    ]


def compute_example_sizes() -> dict[str, np.ndarray]:
    rate = EXAMPLE[1, 1] / EXAMPLE[1].sum()
    only_unprivileged_favorable = np.array([[200, round(200 * rate / (1 - rate))], EXAMPLE[1]])
    return {
        "(a) Original": EXAMPLE,
        "(b) Imbalance only, as SMOTE": (EXAMPLE * EXAMPLE.sum(axis=0).max() / EXAMPLE.sum(axis=0)).round(),
        "(c) Bias only, naively": only_unprivileged_favorable,
        "(d) ORBIS(1, 1)": repair_sizes(EXAMPLE, 1, 1),
        "(e) ORBIS(1, 0)": repair_sizes(EXAMPLE, 1, 0),
        "(f) ORBIS(0, 1)": repair_sizes(EXAMPLE, 0, 1),
    }


def compute(study: Study) -> None:
    study.run_jobs("datasets", [{"dataset": dataset} for dataset in study.chosen_datasets], describe_dataset)


def report(study: Study) -> None:
    ours, paper = (
        table.set_index("dataset").reindex(study.datasets)
        for table in (study.read_results("datasets"), read_published("datasets"))
    )
    columns = {"Rows": ("rows", ",.0f", ",.0f"), "Class imbalance": ("ci", ".3f", ".2f")}
    columns["Disparate impact"] = ("di", ".3f", ".2f")
    table = {
        title: [f"{a:{form}} ({b:{paper_form}})" for a, b in zip(ours[name], paper[name], strict=True)]
        for title, (name, form, paper_form) in columns.items()
    }
    study.publish_table("datasets", pd.DataFrame(table, pd.Index(study.datasets, name="Dataset")))

    figure, axes = plots.create_grid(6, columns=3)
    cells = ["unpriv.\nunfav.", "unpriv.\nfav.", "priv.\nunfav.", "priv.\nfav."]
    for axis, (title, sizes) in zip(axes, compute_example_sizes().items(), strict=True):
        rates, classes = sizes[:, 1] / sizes.sum(axis=1), sizes.sum(axis=0)
        axis.bar_label(axis.bar(cells, sizes.ravel(), color="#0072b2", label="Added"), fontsize=9)
        axis.bar(cells, EXAMPLE.ravel(), color="0.75", label="Original")
        axis.set_title(
            f"{title}\nci {classes[0] / classes[1]:.3f}, di {rates[0] / rates[1]:.3f}", fontsize=10
        )
        axis.set_ylim(0, 570)
    plots.label_figure(figure, "", "Rows")
    plots.save_figure(study, "sizes", figure)


if __name__ == "__main__":
    main(__doc__, compute, report)
