import html
import re

import pytest
from sklearn.linear_model import LogisticRegression

import untrain
from customers import SCHEMA, create_pipeline, fit_model, generate_customers
from untrain.reporting.unlearning import render_unlearning_report


@pytest.mark.filterwarnings("ignore::untrain.UntrainWarning")
def test_estimator_report_describes_components_and_squared_errors():
    train, holdout = generate_customers(), generate_customers(seed=1)
    model = fit_model(create_pipeline(LogisticRegression()), train)
    result = untrain.forget(model, train, [train[SCHEMA.id][0]], holdout=holdout, schema=SCHEMA).result
    text = html.unescape(re.sub("<[^>]*>", " ", render_unlearning_report(result).partition("<body>")[2]))
    assert all(part in text for part in ("The source of every component", "minus the squared error", "ROC AUC"))
    assert re.findall(r"\d tensors?|log odds|class by class|near duplicates|select the recipe", text) == []
