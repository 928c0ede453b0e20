"""The column T_reasons of `Model.predict`."""

import numpy as np
import pandas as pd

from tests.support.simulated_culture import TARGETS, iter_estimates, modify_column, simulate_batch, train_model


def test_reasons_match_those_of_single_rows():
    table = modify_column(simulate_batch(100, duration_h=28), "co2", 4, 8, lambda values: values.iloc[0])
    table = modify_column(table, "temperature", 10, 16, lambda values: values + 2)
    table = modify_column(table, "do", 13, 18, lambda values: values - 40)
    table.loc[table["time_h"] == 20, train_model().inputs] = np.nan
    table = pd.concat([table[:1].assign(time_h=-1.0), table], ignore_index=True)
    rows = list(iter_estimates(table)) * 2
    estimates = train_model().predict(pd.concat([table, table.assign(batch="copy")], ignore_index=True))
    for target in TARGETS:
        reasons = estimates[f"{target}_reasons"]
        assert list(reasons) == ["; ".join(row[target]["reasons"]) for row in rows]
        assert list(reasons == "") == list(estimates[f"{target}_quality"] == "good")
        assert reasons.nunique() > 6
