from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import KNeighborsClassifier

import tiny
import untrain
from untrain.reporting.unlearning import render_unlearning_report
from untrain.results.exactness import TensorSource
from untrain.results.unlearning import ResidualArtifact

pytestmark = pytest.mark.slow

MARKUP_TEXT = "<img src=x onerror=alert(1)>`<b>bold</b>`" + "x" * 300


@pytest.fixture(scope="module")
def results(small, canaries):
    with pytest.warns(untrain.UntrainWarning):
        bare = untrain.audit(small.model, small.train, [1])
    exact = untrain.forget(small.model, small.train, [1, 2], holdout=small.holdout).result
    forget_approximately = partial(untrain.forget, method="approximate")
    few = forget_approximately(small.model, small.train, [1, 2], holdout=small.holdout).result
    sources = {MARKUP_TEXT: TensorSource.CARRIED_OVER}
    return {
        "bare": bare.result,
        "exact": exact,
        "few": replace(
            few,
            notes=[MARKUP_TEXT],
            still_held_by=[ResidualArtifact(MARKUP_TEXT, MARKUP_TEXT)],
            inexact_reason=MARKUP_TEXT,
            tensor_sources=sources,
        ),
        "class": forget_approximately(**vars(small), ids={"label": 1}).result,
        "many": forget_approximately(
            canaries.model, canaries.train, canaries.ids, holdout=canaries.holdout, fit=canaries.fit
        ).result,
    }


def open_report(browser, file, width):
    """Open a report, and assert that it uses no network, starts with its headline and fits the viewport."""
    page, fetched = browser.new_page(viewport={"width": width, "height": 700}, offline=True), []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(file.as_uri())
    assert [url for url in fetched if not url.startswith("data:")] == [file.as_uri()]
    assert page.locator("h1").bounding_box()["y"] < 200
    page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert "None" not in page.inner_text("body").replace("None to set", "")
    return page


@pytest.mark.parametrize("width", [360, 1280])
@pytest.mark.parametrize(("name", "plot_count"), [("bare", 0), ("exact", 3), ("few", 4), ("class", 3), ("many", 6)])
def test_unlearning_report_renders(results, browser, tmp_path, name, plot_count, width):
    (tmp_path / "report.html").write_text(render_unlearning_report(results[name]), encoding="utf-8")
    page = open_report(browser, tmp_path / "report.html", width)
    assert page.locator("#verdict .tag").inner_text() == results[name].audit.verdict
    assert page.locator("img").count() == plot_count
    assert ("<img src=x onerror=alert(1)><b>bold</b>" in page.inner_text("body")) == (name == "few")


@pytest.mark.parametrize("width", [360, 1280])
def test_exact_causal_lm_report_renders(world, browser, tmp_path, width):
    result = untrain.forget(**world.build_arguments(ids=[0, 1], method="retrain")).result
    (tmp_path / "report.html").write_text(render_unlearning_report(result), encoding="utf-8")
    page = open_report(browser, tmp_path / "report.html", width)
    assert page.locator("#tensors tbody tr").count() == len(result.tensor_sources) > 0
    assert "Diversity" not in page.inner_text("body")


@pytest.fixture(scope="module")
def causal_lm_result(world):
    train = [{**row, "perturbed_answer": ["has t1"], "paraphrased_question": "describe"} for row in world.train]
    train[0]["question"] += f" {MARKUP_TEXT}"
    options = untrain.Options(audit="full", samples=2, show_content=True, general={MARKUP_TEXT: train[-3:]})
    return untrain.forget(
        **world.build_arguments(train=train, ids=[0, 1], method="approximate", options=options)
    ).result


@pytest.mark.parametrize("width", [360, 1280])
def test_causal_lm_report_renders(causal_lm_result, browser, tmp_path, width):
    (tmp_path / "report.html").write_text(render_unlearning_report(causal_lm_result), encoding="utf-8")
    page = open_report(browser, tmp_path / "report.html", width)
    text = page.inner_text("body")
    # The gap plot shows decisive checks, and no check with a gap is decisive for 2 records.
    plot_titles = [image.get_attribute("alt") for image in page.locator("img").all()]
    assert plot_titles == ["Each record", "Membership inference: ROC curve"]
    assert text.count(MARKUP_TEXT) == 4
    assert all(words in text for words in ("Min-K%++", "Truth ratio, control", "Perplexity on the holdout"))


@pytest.mark.parametrize("width", [360, 1280])
def test_leakage_report_renders(browser, tmp_path, width):
    probes = [{"question": f"a {MARKUP_TEXT}", "answer": "unsayable"}, {"question": "b", "answer": "a"}]
    settings = {
        "tokenizer": tiny.create_tokenizer(),
        "n": 200,
        "max_new_tokens": 4,
        "show_content": True,
        "sweep": [0.5, 2],
    }
    out = untrain.measure_leakage(tiny.create_model(), probes, max_leak=0.05, **settings).save(tmp_path / "out")
    page = open_report(browser, out / "report.html", width)
    assert page.locator("summary b").all_inner_texts() == ["Probe 2", "Probe 1"]
    assert (page.locator("img").count(), page.locator("svg").count()) == (3, 4)
    assert MARKUP_TEXT in page.inner_text("body")


@pytest.fixture(scope="module", params=[3, 150])
def evaluation(request, tmp_path_factory):
    """Return the saved reports, the index of class 2, and the texts of the class 1 rows that are predicted as 2."""
    class_count, directory = request.param, tmp_path_factory.mktemp("evaluation")
    rng = np.random.default_rng(0)
    names = np.array([MARKUP_TEXT, *(f"class {n}" for n in range(1, class_count))])
    labels, shop = rng.integers(0, class_count, 3000), rng.choice([MARKUP_TEXT, "b", "c"], 3000)
    predictions = np.where(rng.random(3000) < 0.1 + 0.3 * (shop == MARKUP_TEXT), (labels + 1) % class_count, labels)
    table = pd.DataFrame({"label": names[labels], "text": [f"<i>row</i> {n}" for n in range(3000)], MARKUP_TEXT: shop})
    table.loc[0, "label"] = None
    arguments = {"probabilities": 0.5 * np.eye(class_count)[predictions] + 0.5 / class_count, "classes": names}
    result = untrain.evaluate(table=table, by=MARKUP_TEXT, **arguments)
    result.save(directory / "evaluation")
    untrain.compare(table.assign(prediction=names[labels]), result, max_damage=0.02).save(directory / "comparison")
    return (
        directory,
        list(result.classes).index("class 2"),
        table.text[(labels == 1) & (predictions == 2) & table.label.notna()],
    )


@pytest.mark.parametrize("width", [360, 1280])
def test_evaluation_and_comparison_reports_render(evaluation, browser, width):
    directory, column_index, expected_texts = evaluation
    page = open_report(browser, directory / "evaluation" / "report.html", width)
    assert page.locator("img, i, script").count() == 0
    assert page.locator(".slice").count() == 1
    assert "<i>row</i> 0" in page.inner_text("#unlabelled")
    assert page.locator(".drawer:visible").count() == 0
    page.locator(".matrix tr", has=page.locator('th[scope=row][title="class 1"]')).locator("td").nth(
        column_index
    ).click()
    texts = page.locator(".drawer:visible td:nth-child(5)").all_inner_texts()
    assert sorted(texts) == sorted(expected_texts)
    page.locator(".drawer:visible > a").click()
    assert page.locator(".drawer:visible").count() == 0
    page = open_report(browser, directory / "comparison" / "report.html", width)
    assert page.inner_text("h1") == "Overall, the later run is worse"
    assert page.locator("img, i, script").count() == 0


@pytest.fixture(scope="module")
def valuation_directories(tmp_path_factory):
    rng = np.random.default_rng(0)
    names, y = np.array([MARKUP_TEXT, "$a$", "c"]), rng.choice(3, 300, p=[0.1, 0.45, 0.45])
    table = pd.DataFrame(
        {MARKUP_TEXT: 500 * rng.normal(size=300), "a": y + 0.3 * rng.normal(size=300), "b": rng.random(300)}
    )
    table = table.assign(label=names[np.where(np.arange(300) < 30, (y + 1) % 3, y)])
    results = {
        "value": untrain.value(table, validation=table[200:], groups="label"),
        "diagnose": untrain.diagnose(table),
        "improve": untrain.improve(table, estimator=KNeighborsClassifier(), repeats=1),
    }
    return {name: result.save(tmp_path_factory.mktemp("valuation") / name) for name, result in results.items()}


@pytest.mark.parametrize("width", [360, 1280])
@pytest.mark.parametrize("name", ["value", "diagnose", "improve"])
def test_valuation_reports_render(valuation_directories, browser, name, width):
    page = open_report(browser, valuation_directories[name] / "report.html", width)
    assert page.locator("figure img").count() == page.locator("img").count() >= 1
    assert "<b>bold</b>" in page.inner_text("body")
