"""Anything with predict_proba is attacked as a black box. Here ε is a share of each feature's range."""

from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import MinMaxScaler

import rsbench

train, test, y_train, y_test = train_test_split(*load_breast_cancer(return_X_y=True), test_size=100, random_state=0)
scaler = MinMaxScaler(clip=True).fit(train)
model = GradientBoostingClassifier(n_estimators=50, random_state=0).fit(scaler.transform(train), y_train)

results = rsbench.evaluate(model, scaler.transform(test), y_test, eps=[0, 0.02, 0.05], bounds=(0, 1), attack="adaptive")
print(results)
