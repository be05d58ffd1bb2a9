"""XGBoost with 100 trees and its own handling of categories, fitted on the rows that the competitors train on."""

from pathlib import Path

import pandas as pd
from xgboost import XGBClassifier

from rsbench.data.dataset import Columns, View
from rsbench.data.load import load_dataset

FILE = Path(__file__).with_name("adult.csv.gz")


def xgboost():
    train, _ = load_dataset(str(FILE), view=View(columns=Columns("target"))).for_training()
    table = pd.read_csv(FILE).drop(columns=["target", "fnlwgt", "education-num"])
    table = table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))
    return XGBClassifier(n_estimators=100, enable_categorical=True).fit(table.iloc[train.index], train.labels.numpy())
