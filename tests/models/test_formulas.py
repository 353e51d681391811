"""The formula models' initial values are the classical estimates, so these tests need no fit."""

import decimal
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from statsmodels.sandbox.regression.gmm import IV2SLS

from jaxel import datasets, models

ROW_COUNT = 60


def simulate_frame():
    rng = np.random.default_rng(0)
    x, z1, z2, noise = rng.normal(size=(4, ROW_COUNT))
    w = z1 + z2 + noise
    return pd.DataFrame(
        {
            "x": x,
            "z1": z1,
            "z2": z2,
            "w": w,
            "y": 1 + x + w + noise + rng.normal(size=ROW_COUNT),
            "group": rng.choice(["a", "b", "c"], ROW_COUNT),
            "flag": rng.random(ROW_COUNT) < 0.5,
            "size": rng.integers(1, 100, ROW_COUNT),
            "event": rng.random(ROW_COUNT) < 0.4 + 0.1 * np.tanh(x),
            "visits": rng.poisson(np.exp(1.5 + 0.2 * x)),
            "cost": rng.gamma(5, np.exp(0.2 * x)),
        }
    )


FRAME = simulate_frame()
X = np.c_[np.ones(ROW_COUNT), FRAME.x]


def get_initial_values(model):
    return np.array(list(model.init.values()))


def evaluate_moments(model, params=None):
    return np.asarray(model.moments(params or model.init, model.data))


def assert_equivalent_models(model, other):
    assert list(model.init) == list(other.init)
    np.testing.assert_allclose(get_initial_values(model), get_initial_values(other), rtol=1e-10)
    np.testing.assert_allclose(
        evaluate_moments(model), evaluate_moments(other), rtol=1e-9, atol=1e-9
    )


def test_linear_with_categories_interactions_and_transforms():
    model = models.linear("y ~ x * group + flag + log(size) + I(x**2)", FRAME)
    b, c, x = FRAME.group == "b", FRAME.group == "c", FRAME.x
    columns = {
        "Intercept": np.ones(ROW_COUNT),
        "x": x,
        "group[T.b]": b,
        "group[T.c]": c,
        "flag": FRAME.flag,
        "log(size)": np.log(FRAME["size"]),
        "I(x ** 2)": x**2,
        "x:group[T.b]": x * b,
        "x:group[T.c]": x * c,
    }
    design = pd.DataFrame(columns).to_numpy(float)
    expected = sm.OLS(FRAME.y.to_numpy(), design).fit()
    assert list(model.init) == list(columns)
    np.testing.assert_allclose(get_initial_values(model), expected.params)
    np.testing.assert_allclose(evaluate_moments(model), design * expected.resid[:, None])


def test_iv_is_initialised_at_two_stage_least_squares():
    model = models.iv("y ~ x + [w ~ z1 + z2]", FRAME)
    x, z = np.c_[np.ones(ROW_COUNT), FRAME[["w", "x"]]], np.c_[X, FRAME[["z1", "z2"]]]
    expected = IV2SLS(FRAME.y.to_numpy(), x, z).fit()
    assert list(model.init) == ["Intercept", "w", "x"]
    np.testing.assert_allclose(get_initial_values(model), expected.params)
    np.testing.assert_allclose(evaluate_moments(model), z * expected.resid[:, None])
    assert evaluate_moments(models.iv("y ~ 0 + [w ~ z1]", FRAME)).shape == (ROW_COUNT, 1)
    assert evaluate_moments(models.iv("y ~ [w + w:x ~ z1 + z1:x + group]", FRAME)).shape == (
        ROW_COUNT,
        5,
    )


LINKS = sm.families.links


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.DomainWarning")
@pytest.mark.parametrize(
    ("response", "family", "link", "reference_link"),
    [
        ("y", "gaussian", None, LINKS.Identity),
        ("cost", "gaussian", "log", LINKS.Log),
        ("cost", "gaussian", "inverse", LINKS.InversePower),
        ("event", "binomial", None, LINKS.Logit),
        ("event", "binomial", "probit", LINKS.Probit),
        ("event", "binomial", "cloglog", LINKS.CLogLog),
        ("event", "binomial", "log", LINKS.Log),
        ("event", "binomial", "identity", LINKS.Identity),
        ("visits", "poisson", None, LINKS.Log),
        ("visits", "poisson", "sqrt", LINKS.Sqrt),
        ("visits", "poisson", "identity", LINKS.Identity),
        ("cost", "gamma", None, LINKS.InversePower),
        ("cost", "gamma", "log", LINKS.Log),
        ("cost", "gamma", "identity", LINKS.Identity),
    ],
)
def test_glm_scores(response, family, link, reference_link):
    offset = FRAME.z1.to_numpy() / 100
    model = models.glm(f"{response} ~ x", FRAME, family, link, offset=offset)
    y = FRAME[response].to_numpy(float)
    reference = sm.GLM(y, X, getattr(sm.families, family.title())(reference_link()), offset=offset)
    np.testing.assert_allclose(
        get_initial_values(model), reference.fit(tol=1e-14).params, rtol=1e-5
    )
    perturbed = {name: 1.02 * value for name, value in model.init.items()}
    expected = reference.score_obs(1.02 * get_initial_values(model), scale=1.0)
    np.testing.assert_allclose(evaluate_moments(model, perturbed), expected, rtol=1e-8)


def test_an_invalid_mean_has_zero_likelihood():
    model = models.glm("cost ~ x", FRAME, "gamma")
    assert model.log_ratio(model.init) == pytest.approx(0, abs=1e-10)
    assert model.log_ratio({"Intercept": 0.2, "x": 0.2}) == -np.inf


def test_offsets_in_the_formula_and_by_name():
    frame = FRAME.assign(exposure=np.log(FRAME["size"]), net=FRAME.y - FRAME.w)
    assert_equivalent_models(
        models.glm("visits ~ x + offset(log(size))", frame, "poisson"),
        models.glm("visits ~ x", frame, "poisson", offset="exposure"),
    )
    assert_equivalent_models(
        models.linear("y ~ x + offset(w)", frame), models.linear("net ~ x", frame)
    )


def test_a_binomial_response_may_be_two_labels():
    frame = FRAME.assign(answer=np.where(FRAME.event, "yes", "no"))
    model = models.glm("answer ~ x", frame, "binomial")
    assert_equivalent_models(model, models.glm("event ~ x", frame, "binomial"))
    assert "answer[yes]" in model.notes[0]


def test_quantile_initial_values_minimise_the_check_loss():
    y = FRAME.y.to_numpy()
    # The optimum is a line through two of the points.
    lines = np.array(
        [np.linalg.solve(X[[i, j]], y[[i, j]]) for i in range(ROW_COUNT) for j in range(i)]
    )
    residuals = y - lines @ X.T
    expected = [lines[(residuals * (tau - (residuals < 0))).sum(1).argmin()] for tau in (0.25, 0.9)]

    joint = models.quantile("y ~ x", FRAME, [0.25, 0.9])
    assert list(joint.init)[1:3] == ["x[tau=0.25]", "Intercept[tau=0.9]"]
    np.testing.assert_allclose(get_initial_values(joint), np.ravel(expected), rtol=1e-8)
    np.testing.assert_allclose(
        evaluate_moments(joint, dict(zip(joint.init, [0.0, 1.0, 2.0, 0.5], strict=True))),
        np.c_[X * (0.25 - (y < X[:, 1]))[:, None], X * (0.9 - (y < X @ [2, 0.5]))[:, None]],
    )
    scaled = models.quantile("I(y / 1e12) ~ I(1e9 * x)", FRAME, 0.9)
    np.testing.assert_allclose(get_initial_values(scaled), expected[1] / [1e12, 1e21], rtol=1e-8)


def test_mean_of_a_vector_a_matrix_and_a_frame():
    assert models.mean(pd.Series([1, None, 4], dtype="Int8")).init == {"mean": 2.5}
    assert models.mean(pl.Series([True, None, False])).init == {"mean": 0.5}
    expected = np.average(FRAME[["x", "y"]], 0, FRAME["size"])
    for model in (
        models.mean(FRAME[["x", "size", "y"]], counts="size"),
        models.mean(FRAME[["x", "y"]].to_numpy(), counts=FRAME["size"]),
    ):
        np.testing.assert_allclose(model.init["mean"], expected)


INCOMPLETE = FRAME.astype({"size": object, "flag": object, "group": object})
INCOMPLETE.loc[3, "x"], INCOMPLETE.loc[5, "size"], INCOMPLETE.loc[8, "flag"] = np.nan, None, None
INCOMPLETE.loc[13, "group"], INCOMPLETE.loc[21, "w"] = None, np.nan
COMPLETE = FRAME.drop([3, 5, 8, 13])
LISTS = INCOMPLETE.to_dict("list")


@pytest.mark.parametrize(
    "data",
    [
        INCOMPLETE,
        INCOMPLETE.convert_dtypes(),
        INCOMPLETE.set_axis(["same"] * ROW_COUNT),
        INCOMPLETE.astype(
            {"group": pd.CategoricalDtype(["unused", "a", "b", "c"]), "size": "Int8"}
        ),
        INCOMPLETE.assign(y=INCOMPLETE.y.map(decimal.Decimal), when=pd.Timestamp("2020-01-01")),
        LISTS,
        pl.DataFrame(LISTS),
        pl.DataFrame(LISTS).cast({"group": pl.Categorical, "size": pl.UInt8}),
        pl.DataFrame(LISTS).cast({"group": pl.Enum(["unused", "a", "b", "c"])}),
    ],
)
def test_incomplete_rows_are_dropped_in_every_container(data):
    formula = "y ~ center(x) + group + flag + I(size**2) + C(size > 50)"
    model = models.linear(formula, data)
    assert_equivalent_models(model, models.linear(formula, COMPLETE))
    np.testing.assert_array_equal(model.data["row"], COMPLETE.index)
    assert model.notes[0].startswith("Dropped 4 of 60 rows for missing values in x (1)")


def test_float32_and_large_integer_columns():
    float32_frame = FRAME.astype({"x": np.float32})
    formula = "y ~ exp(x) + I(big**3)"
    assert_equivalent_models(
        models.linear(formula, float32_frame.assign(big=FRAME["size"] * 10**7)),
        models.linear(formula, float32_frame.astype({"x": float}).assign(big=FRAME["size"] * 1e7)),
    )
    shifted = models.linear("y ~ I(1e9 + x)", FRAME)
    assert get_initial_values(shifted)[1] == pytest.approx(
        get_initial_values(models.linear("y ~ x", FRAME))[1], rel=1e-5
    )


def test_column_names_with_special_characters():
    names = {"y": "durée [h]", "x": "a.b", "size": "âge (ans)", "group": "type", "w": "scale"}
    frame = FRAME.rename(columns=names).assign(**{"`n` + 1": 2.0})
    formula = "`durée [h]` ~ a.b + log(`âge (ans)`) + C(type) + scale + Q('z1')"
    np.testing.assert_allclose(
        get_initial_values(models.linear(formula, frame, counts="`n` + 1")),
        get_initial_values(models.linear("y ~ x + log(size) + group + w + z1", FRAME)),
    )


def test_codes_levels_dot_operator_and_context():
    frame = FRAME.assign(code=FRAME["size"] % 2, text=(FRAME["size"] % 2).astype(str))
    for column in ("code", "text"):
        assert list(models.linear(f"y ~ C({column})", frame).init)[1] == f"C({column})[T.1]"
    ordered = pl.DataFrame(LISTS).cast({"group": pl.Enum(["c", "b", "a"])})
    assert list(models.linear("y ~ group", ordered).init)[1:] == ["group[T.b]", "group[T.a]"]
    dot_model = models.linear("y ~ .", FRAME[["y", "x", "size"]], counts="size")
    assert list(dot_model.init) == ["Intercept", "x"]
    context_model = models.linear("y ~ times(x, k)", FRAME, context={"times": np.multiply, "k": 1})
    np.testing.assert_allclose(
        get_initial_values(context_model), get_initial_values(models.linear("y ~ x", FRAME))
    )


@pytest.mark.parametrize("option", ["counts", "sampling_weights", "clusters"])
def test_dropped_rows_are_removed_from_per_row_options(option):
    complete = FRAME.drop([3, 5])
    expected = models.linear("y ~ x", complete, **{option: complete["size"].to_numpy()})
    params = {"Intercept": 1.2, "x": 0.9}
    for option_value in ("size", LISTS["size"]):
        model = models.linear("y ~ x", INCOMPLETE, **{option: option_value})
        assert model.log_ratio(params) == pytest.approx(float(expected.log_ratio(params)))
    assert model.log_ratio(model.init) == pytest.approx(0, abs=1e-12)


def test_a_zero_count_drops_the_row_and_its_category():
    model = models.linear("y ~ group", FRAME, counts=FRAME.group != "a")
    assert_equivalent_models(model, models.linear("y ~ group", FRAME[FRAME.group != "a"]))


INVALID_COLUMNS = FRAME.assign(
    text=FRAME.x.round(2).astype(str).mask(FRAME.flag & (FRAME.x > 1), "n/a"),
    total=(FRAME.x + FRAME.z1).astype(np.float32),
    rare=FRAME.group.mask(FRAME.index == 7, "d"),
    when=pd.date_range("2020", periods=ROW_COUNT),
    empty=np.nan,
    firm=FRAME.index // 4,
    treated=FRAME.index < 3,
    first=pd.Categorical(np.where(FRAME.index == 7, 0, 1 + FRAME.index % 3)),
    constant_a=FRAME.visits.mask(FRAME.group == "a", 2),
    constant_c=FRAME.visits.mask(FRAME.group == "c", 2),
    same="a",
    Intercept=FRAME.x,
    split=FRAME.x > 0.1,
    partly=FRAME.event & (FRAME.group != "b"),
    unrelated=sm.OLS(FRAME.z1, np.c_[np.ones(ROW_COUNT), FRAME.w]).fit().resid,
)


@pytest.mark.parametrize(
    ("build_model", "formula", "options", "message_pattern"),
    [
        (models.linear, "y ~ log(sise)", {}, "no column 'sise'. Did you mean 'size'"),
        (models.linear, "y ~ x", {"counts": "n"}, "no column 'n'"),
        (models.linear, "y ~ text", {}, "'text' holds numbers stored as text"),
        (models.linear, "text ~ x", {}, "'text' holds numbers stored as text"),
        (models.linear, "y ~ when", {}, "'when' holds values of type datetime"),
        (models.linear, "y ~ x + w + z1 + total", {}, "'total' is a .* of 'x', 'z1'. Remove"),
        (models.linear, "y ~ rare", {}, r"'rare\[T.d\]' depends only on row 7"),
        (models.linear, "y ~ same", {}, "'same' has the one category"),
        (models.linear, "y ~ empty", {}, r"No complete rows .* empty \(60\)"),
        (models.linear, "y ~ log(x)", {}, r"'log\(x\)' is infinite or undefined in rows 1, 4"),
        (models.linear, "y ~ C(x)", {}, "60 regressors, which need more rows"),
        (models.linear, "y ~ mine(x)", {}, "'mine' is not defined.*context="),
        (models.linear, "group ~ x", {}, "response must be one numeric column"),
        (models.linear, "I(2 * x) ~ x", {}, "exactly"),
        (models.linear, "x + y", {}, "needs a response"),
        (models.linear, "y ~ x z1", {}, "backticks"),
        (models.linear, "y ~ 0", {}, "no regressors"),
        (models.linear, "y ~ x:offset(w)", {}, "offset cannot"),
        (models.linear, "y ~ [w ~ z1]", {}, "Use jaxel.models.iv"),
        (models.linear, "y ~ x", {"counts": [1, 2]}, "x has 60, counts has 2"),
        (models.linear, "y ~ x", {"counts": "x"}, "counts must be finite and non-negative"),
        (models.linear, "y ~ x", {"counts": FRAME["size"][::-1]}, "different index"),
        (models.linear, "y ~ x", {"init": {"b": 0}}, r"init names \['b'\]"),
        (models.linear, "y ~ x", {"weights": "size"}, "counts= .* or sampling_weights="),
        (models.linear, "y ~ Intercept", {}, "Rename it"),
        (models.glm, "I(0 * x + 2) ~ x", {"family": "poisson"}, "exactly"),
        (models.glm, "I(0 * x) ~ x + z1", {"family": "binomial"}, "separation"),
        (models.iv, "y ~ x", {}, "names no instruments"),
        (models.iv, "y ~ [w + x ~ z1]", {}, "3 coefficients but 2 instruments"),
        (models.iv, "y ~ [w ~ unrelated]", {}, "uncorrelated"),
        (models.iv, "y ~ w + [w ~ z1]", {}, "w is endogenous"),
        (models.iv, "y ~ x * [w ~ z1]", {}, "part of an interaction"),
        (models.iv, "y ~ x + [w ~ z1 + total]", {}, "instruments are collinear"),
        (models.glm, "y ~ x", {"family": "normal"}, "family must be one of"),
        (models.glm, "y ~ x", {"link": "logit"}, "link must be one of"),
        (models.glm, "visits ~ x", {"family": "binomial"}, "visits to be between 0 and 1"),
        (models.glm, "y ~ x", {"family": "gamma"}, "y to be positive"),
        (models.glm, "split ~ z1 + x + w", {"family": "binomial"}, "separation.* 'x', so"),
        (models.glm, "split ~ z1 + x + w", {"family": "binomial", "link": "probit"}, "separation"),
        (models.glm, "partly ~ x + group", {"family": "binomial"}, r"by 'group\[T.b\]', so"),
        (models.glm, "partly ~ x + group", {"family": "poisson"}, r"by 'group\[T.b\]', so"),
        (
            models.linear,
            "y ~ x + C(firm)",
            {"clusters": "firm"},
            r"Each level of C\(firm\) lies in one cluster",
        ),
        (
            models.linear,
            "y ~ x + treated",
            {"clusters": "firm"},
            "of 'treated' depends .* one cluster",
        ),
        (models.iv, "y ~ [w ~ z1 + treated]", {"clusters": "firm"}, "of 'treated' depends"),
        (models.linear, "y ~ first", {}, "of level '0' of first depends only on row 7"),
        (
            models.linear,
            "constant_c ~ group",
            {},
            r"of 'group\[T.c\]' depends .* fits constant_c exactly",
        ),
        (models.linear, "constant_a ~ group", {}, "of level 'a' of group depends"),
        (models.glm, "constant_c ~ group", {"family": "poisson"}, r"of 'group\[T.c\]' depends"),
        (models.quantile, "constant_c ~ group", {}, r"of 'group\[T.c\]' depends"),
        (models.linear, "y ~ C(group, levels=['a', 'b'])", {}, r"omits \['c'\]"),
        (models.linear, "y ~ I(log(x) > 0)", {}, r"log\(x\) is undefined in rows 1, 4"),
        (models.linear, "y ~ C(group.shift())", {}, "changes when they are dropped"),
        (models.linear, "y ~ x + offset(group)", {}, r"offset\(group\).* holds text"),
        (models.linear, "y ~ x + offset(np.c_[x, w])", {}, "must be one numeric column"),
        (models.linear, "y ~ C(x):C(w)", {}, r"3,481 of them from C\(x\):C\(w\)"),
        (models.linear, "y ~ I(x^2)", {}, r"Write \*\* for a power"),
        (models.linear, "y ~ factor(group)", {}, r"is C\(g\)"),
        (models.linear, "y ~ as.factor(group)", {}, r"is C\(g\)"),
        (models.linear, "y ~ x + (1 | group)", {}, "Pass clusters="),
        (models.linear, "y ~ ifelse(x > 0, 1, 0)", {}, "np.where"),
        (models.linear, "y ~ poly(x, 2, raw = TRUE)", {}, "are True and False"),
        (models.glm, "cbind(visits, size) ~ x", {}, "sampling_weights="),
        (models.iv, "y ~ w | z1", {}, r"\[w ~ z\]"),
        (models.quantile, "y ~ x", {"tau": 50}, "between 0 and 1"),
        (models.quantile, "y ~ x", {"tau": [0.5, 0.5]}, "repeats"),
    ],
)
def test_invalid_input_is_rejected(build_model, formula, options, message_pattern):
    with pytest.raises((ValueError, TypeError), match=message_pattern):
        build_model(formula, INVALID_COLUMNS, **options)


def test_too_many_categories_are_rejected_before_they_are_expanded():
    with pytest.raises(ValueError, match="'id' has 200000 categories"):
        models.linear("y ~ C(id)", {"y": np.zeros(200_000), "id": np.arange(200_000)})


def test_importing_jaxel_does_not_import_pandas_or_formulaic():
    code = "import sys, jaxel; assert not {'formulaic', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_separation_of_two_rows_among_many():
    index = np.arange(50_000)
    with pytest.raises(ValueError, match=r"separation.* by 'rare', so"):
        models.glm("y ~ rare", {"y": (index % 2 == 0) & (index > 1), "rare": index < 2}, "binomial")


def test_booleans_are_added_as_numbers():
    actual = models.linear("y ~ I(flag + event)", FRAME)
    expected = np.polyfit(FRAME.flag * 1.0 + FRAME.event, FRAME.y, 1)[::-1]
    np.testing.assert_allclose(get_initial_values(actual), expected)


def test_the_dot_operator_excludes_the_offset():
    assert list(models.linear("y ~ . + offset(w)", FRAME[["y", "x", "w"]]).init) == [
        "Intercept",
        "x",
    ]


@pytest.mark.parametrize(
    ("formula", "message_pattern"),
    [
        ("y ~ x^2", "for a power"),
        ("y ~ x - offset(w)", "subtract"),
        ("y ~ I((x > 0) + (w > 0))", "'or'"),
    ],
)
def test_misleading_operators_are_rejected(formula, message_pattern):
    with pytest.raises(ValueError, match=message_pattern):
        models.linear(formula, FRAME)


def test_misaligned_series():
    with pytest.raises(ValueError, match="different indexes"):
        models.linear("y ~ x", {"y": FRAME.y, "x": FRAME.x.sort_values()})


@pytest.mark.parametrize("term", ["C(pd.cut(x, [-1, 0, 9]))", "pd.cut(x, [-1, 0, 9])"])
def test_a_row_with_a_missing_computed_category_is_dropped(term):
    model = models.linear(f"y ~ {term}", FRAME, context={"pd": pd}, counts="size")
    selected = FRAME[FRAME.x > -1]
    expected = np.polyfit(selected.x > 0, selected.y, 1, w=np.sqrt(selected["size"]))[::-1]
    np.testing.assert_allclose(get_initial_values(model), expected)
    np.testing.assert_array_equal(model.data["row"], selected.index)
    assert (
        f"Dropped {ROW_COUNT - len(selected)} of {ROW_COUNT} rows for missing values in"
        in model.notes[0]
    )


def test_a_categorical_offset_uses_its_numeric_values():
    frame = FRAME.assign(shift=pd.Categorical(FRAME["size"] % 3 * 1.5))
    expected = models.linear("I(y - size % 3 * 1.5) ~ x", frame)
    assert_equivalent_models(models.linear("y ~ x + offset(shift)", frame), expected)
    assert_equivalent_models(models.linear("y ~ x", frame, offset="shift"), expected)


def test_the_dot_operator_includes_labels_that_are_not_text():
    model = models.linear("y ~ .", {"y": FRAME.y, 0: FRAME.x, 2020: FRAME.w})
    assert list(model.init) == ["Intercept", "0", "2020"]
    np.testing.assert_allclose(
        get_initial_values(model), get_initial_values(models.linear("y ~ x + w", FRAME))
    )


@pytest.mark.parametrize(
    ("formula", "label", "message_pattern"),
    [
        ("y ~ .", 1, "Column '1' has the same text"),
        ("y ~ `1`", "1", "Column '1' has the same text"),
        ("y ~ . + exp(x)", "exp(x)", r"Column 'exp\(x\)' has the same text"),
        ("y ~ .", "group[T.b]", r"both give a column named 'group\[T.b\]'"),
        ("y ~ x:w + `x:w`", "x:w", "both give a column named 'x:w'"),
    ],
)
def test_a_label_that_collides_with_a_term_is_rejected(formula, label, message_pattern):
    with pytest.raises(ValueError, match=message_pattern):
        models.linear(formula, {**FRAME[["y", "x", "w", "group"]], label: FRAME.z1})


@pytest.mark.parametrize(
    ("build_model", "formula"),
    [
        (models.linear, "y ~ size + flag + x"),
        (models.linear, "y ~ 0 + x"),
        (models.iv, "y ~ x + [w ~ z2 + z1]"),
    ],
)
def test_numeric_columns_give_the_same_matrix_as_formulaic(build_model, formula):
    actual = build_model(formula, FRAME)
    expected = build_model(formula.replace("x", "I(x)"), FRAME)  # evaluated by formulaic
    assert list(actual.init) == [name.replace("I(x)", "x") for name in expected.init]
    for key, array in expected.data.items():
        np.testing.assert_array_equal(actual.data[key], array)


def test_the_parse_cache_distinguishes_column_names():
    for name in ("x", "w"):
        assert list(models.linear("y ~ .", FRAME[["y", name]]).init) == ["Intercept", name]


def test_glm_does_not_compile_for_each_row_count(compilations):
    models.glm("event ~ x", FRAME, "binomial")
    compilations.clear()
    for row_count in range(ROW_COUNT - 5, ROW_COUNT):
        models.glm("event ~ x", FRAME[:row_count], "binomial")
    assert not compilations


def test_engel_data_match_statsmodels():
    expected = sm.datasets.engel.load_pandas().data
    pd.testing.assert_frame_equal(pd.DataFrame(datasets.engel()), expected, rtol=1e-14)


def test_the_kept_spec_encodes_new_rows_with_the_fitted_levels_and_centre():
    data = {"y": [1.0, 3, 2, 7, 5, 4], "x": [0.0, 1, 2, 3, 4, 8], "group": list("aabbab")}
    spec = models.linear("y ~ center(x) + group", data).model_spec
    actual = spec.get_model_matrix(pd.DataFrame({"x": [10.0], "group": ["b"]}))
    np.testing.assert_array_equal(actual, [[1, 7, 1]])
