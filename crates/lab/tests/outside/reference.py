"""Prints SciPy's statistics for each pair of samples in a JSON file."""

import json
import sys
from pathlib import Path

import numpy as np
from scipy import stats


def reference(a, b):
    welch = stats.ttest_ind(a, b, equal_var=False)
    pooled_d = stats.ttest_ind(a, b).statistic * np.sqrt(1 / len(a) + 1 / len(b))
    hedges_g = pooled_d * (1 - 3 / (4 * (len(a) + len(b)) - 9))
    ranks = stats.mannwhitneyu(a, b)
    xs, ys = a[: len(b)], b[: len(a)]
    return {
        "quantiles": list(np.quantile(a, [0, 0.25, 0.5, 0.99, 1])),
        "summary": [np.mean(a), stats.tstd(a), stats.t.ppf(0.975, len(a) - 1) * stats.sem(a)],
        "welch": [welch.statistic, welch.df, welch.pvalue, *welch.confidence_interval(), hedges_g],
        "mann_whitney": [ranks.statistic, ranks.pvalue, np.mean(np.sign(np.subtract.outer(a, b)))],
        "correlation": [*stats.pearsonr(xs, ys), *stats.spearmanr(xs, ys), stats.linregress(xs, ys).slope],
    }


json.dump([reference(*case) for case in json.loads(Path(sys.argv[1]).read_text())], sys.stdout)
