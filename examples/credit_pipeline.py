"""A forest on words, whole numbers and empty cells. Only rows that could exist count, and each is settled exactly."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import rsbench

random = np.random.RandomState(0)
table = pd.DataFrame(
    {
        "job": random.choice(["clerk", "nurse", "none"], 600),
        "loans": random.randint(0, 6, 600),
        "years": np.where(random.rand(600) < 0.1, np.nan, random.randint(0, 30, 600)),
        "income": random.uniform(1, 9, 600).round(2),
    }
)
score = table["income"] - table["loans"] + table["years"].fillna(0) / 10 - 2 * (table["job"] == "none")
labels = np.where(score > 3, "repaid", "defaulted")
encode = make_column_transformer((OneHotEncoder(), ["job"]), remainder="passthrough")
model = make_pipeline(encode, RandomForestClassifier(15, max_depth=5, random_state=0)).fit(table[50:], labels[50:])

threat = {"eps": [0.5, 1], "bounds": (0, None), "swaps": 1, "only_up": "years", "effort": "quick"}
results = rsbench.evaluate(model, table[:50], labels[:50], attack="adaptive", **threat)
print(results, table[:50].compare(results.adversarial(0.5)).head(), sep="\n")
print(rsbench.certify(model, table[:50], labels[:50], **threat))
