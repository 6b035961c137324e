"""Reading data frames. What a detector then finds in them is tested in test_tables.py."""

import datetime
import decimal
import io
import json
import pickle
from dataclasses import asdict

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest
import skops.io
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV

from skad import SparseCAEDetector, to_onnx
from skad.inputs import Schema, refuse_sensor_windows
from skad.synthetic import make_anomalies
from tests.data import QUICK, rows

pytestmark = pytest.mark.filterwarnings("ignore:These columns are ignored", "ignore:.*outliers")
NAN = np.nan
MAKERS = [pd.DataFrame, pl.DataFrame, pa.table]
READERS = [pd.read_csv, pl.read_csv, pyarrow.csv.read_csv]
each_maker = pytest.mark.parametrize("make", MAKERS, ids=["pandas", "polars", "pyarrow"])
each_reader = pytest.mark.parametrize("read", READERS, ids=["pandas", "polars", "pyarrow"])


def orders(n=120, seed=0):
    rng = np.random.default_rng(seed)
    numbers = seed * n + np.arange(n)
    return pd.DataFrame(
        {
            "row": numbers,
            "order": [f"secret-{number}" for number in numbers],
            "day": (np.datetime64("2024-01-01") + (numbers // 20).astype("m8[D]")).astype(str),
            "shop": rng.choice(["Oslo", "Lima", "Ålesund", None], n),
            "paid": rng.random(n) < 0.7,
            "price": np.where(rng.random(n) < 0.1, NAN, rng.normal(20, 3, n).round(2)),
            "quantity": rng.integers(1, 9, n),
        }
    )


def through_csv(frame, read):
    return read(io.BytesIO(frame.to_csv(index=False).encode()))


def learn(frame):
    return Schema.learn(frame, np.arange(len(frame)))


def kind_of(values):
    return learn(pd.DataFrame({"x": values})).columns[0].kind


def fit(X, y=None):
    return SparseCAEDetector(**QUICK).fit(X, y)


@pytest.fixture(scope="module")
def detector():
    return fit(orders())


# Categories


@each_reader
def test_a_csv_file_reads_alike_in_each_library(read):
    frame = orders()
    schema = learn(through_csv(frame, read))
    kinds = ["counter", "identifier", "date", "category", "category", "number", "number"]
    assert [column.kind for column in schema.columns] == kinds
    assert schema.n_levels == (0, 0, 0, 3, 2, 0, 0)
    shops = frame["shop"].map({"Lima": 0, "Oslo": 1, "Ålesund": 2})
    expected = np.c_[np.full((120, 3), NAN), shops, frame["paid"], frame[["price", "quantity"]]]
    for other in READERS:
        assert_array_equal(schema.encode(through_csv(frame, other)), expected)


@each_reader
def test_a_row_from_a_csv_file_scores_as_in_its_frame(detector, read):
    new = orders(2, seed=99)
    new.loc[0, ["shop", "price", "day"]] = None
    scores = [detector.anomaly_score(through_csv(new[at : at + 1], read))[0] for at in range(2)]
    assert_allclose(scores, detector.anomaly_score(new))


@each_maker
@pytest.mark.parametrize(
    ("known", "later", "codes"),
    [
        (["Oslo", "oslo", "Lima"], [" OSLO ", "Pune", "", " ", None], [1, -1, NAN, NAN, NAN]),
        (["Ålesund", "Lima"], ["A\u030alesund"], [1]),
        ([200, 404], ["404", "200.0", "503"], [1, 0, -1]),
        (["007", "804"], [804.0, 7.0, NAN], [1, 0, NAN]),
        ([True, False], ["true", "FALSE", "maybe"], [1, 0, -1]),
        ([True, False], [0, 1], [0, 1]),
        ([2**60, 2**60 + 1], [2**60 + 1, 2**60 + 2], [1, -1]),
    ],
)
def test_spellings_of_a_level(make, known, later, codes):
    schema = learn(pd.DataFrame({"x": pd.Categorical(known * 3)}))
    assert_array_equal(schema.encode(make({"x": later}))[:, 0], codes)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.none() | st.text("abøÅ -", max_size=3), max_size=12),
    st.sampled_from(MAKERS),
    st.sampled_from(MAKERS),
)
def test_codes_follow_the_levels_and_survive_decoding(texts, make, make_later):
    cells = ["a", *texts] * 2
    schema = learn(make({"x": cells}))
    later = make_later({"x": [cell and f" {cell.upper()}" for cell in cells]})
    keys = [(cell or "").strip().lower() for cell in cells]
    levels = sorted(set(keys) - {""})
    matrix = schema.encode(later)
    assert_array_equal(matrix[:, 0], [levels.index(key) if key else NAN for key in keys])
    assert_array_equal(schema.encode(schema.decode(matrix, later)), matrix)


def test_the_saved_file_holds_no_identifier_and_no_level_of_an_anomaly():
    frame = orders()
    frame.loc[:4, "shop"] = "Atlantis"
    fitted = fit(frame, np.arange(120) < 5)
    saved = pickle.dumps(fitted)
    assert b"Oslo" in saved and b"Atlantis" not in saved and b"secret" not in saved
    schema = fitted._model.form.schema
    assert_array_equal(schema.encode(frame)[:5, 3], -1)
    assert Schema.from_saved(skops.io.loads(skops.io.dumps(asdict(schema)))) == schema
    assert_array_equal(pickle.loads(saved).anomaly_score(frame), fitted.anomaly_score(frame))


# Numbers


@each_maker
@pytest.mark.parametrize("cell", ["N/A", "1,5", "1.234,50", "$12", "12%", " 7"])
def test_numbers_as_text_are_refused_with_a_cell(make, cell):
    with pytest.raises(ValueError, match=r"'x' is text.*astype\('category'\)") as error:
        learn(make({"x": ["12", "13", "14", cell] * 5}))
    assert repr(cell) in str(error.value)


@each_maker
def test_numbers_that_arrive_as_text_are_read_or_named(make):
    schema = learn(make({"x": [1.0, 2.5]}))
    assert_array_equal(schema.encode(make({"x": [" 1.5", "", None]}))[:, 0], [1.5, NAN, NAN])
    for cell in ("1,5", "inf", datetime.date(2024, 1, 1), datetime.timedelta(1)):
        with pytest.raises(ValueError, match="'x'"):
            schema.encode(make({"x": [cell]}))


@each_maker
def test_durations_and_decimals_are_numbers(make):
    waits = [datetime.timedelta(minutes=1), None, datetime.timedelta(seconds=1.5)]
    frame = make({"wait": waits, "sum": [decimal.Decimal("1.5"), decimal.Decimal(2), None]})
    schema = learn(frame)
    expected = np.array([[60, 1.5], [NAN, 2], [1.5, NAN]])
    assert_array_equal(schema.encode(frame), expected)
    assert_array_equal(schema.encode(schema.decode(expected, frame)), expected)
    with pytest.raises(ValueError, match="'wait' held durations"):
        schema.encode(make({"wait": [60], "sum": [1]}))


@each_maker
@pytest.mark.parametrize("other", [["a", "b"], [1, 2]])
def test_infinity_and_lists_are_refused_by_name(make, other):
    for cells in ([1.0, np.inf], [[1], [2]]):
        with pytest.raises(ValueError, match="'bad'"):
            fit(make({"other": other * 10, "bad": cells * 10}))


# Identifiers and dates


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%d.%m.%Y", "%m/%d/%y", "%Y%m%d", "%Y-%m", "%d-%b-%y", "%B %d, %Y", "%H:%M"),
        *("%Y-%m-%dT%H:%M:%SZ", "%m/%d/%Y %I:%M %p", "%a, %d %b %Y", "%d/%b/%Y:%H:%M:%S", "%c"),
    ],
)
def test_dates_as_text_are_ignored(form):
    days = pd.date_range("2024-01-25", periods=10, freq="25h").repeat(20)
    assert kind_of(days.strftime(form)) == "date"


@pytest.mark.parametrize(
    "cells",
    [
        ["jan", "may"],
        ["Mon", "Tue"],
        ["1.2.10", "1.3.11"],
        ["10.0.0.1", "192.168.100.7"],
        ["10-19", "20-29"],
        ["<3", ">=3"],
        ["01234", "90210"],
        ["Market 1", "Market 2"],
    ],
    ids=str,
)
def test_categories_that_resemble_dates_or_numbers(cells):
    assert kind_of(cells * 10) == "category"


@pytest.mark.parametrize(("n_distinct", "kind"), [(90, "category"), (91, "identifier")])
def test_text_that_is_nearly_all_distinct(n_distinct, kind):
    assert kind_of([f"c{at % n_distinct}" for at in range(100)]) == kind


@pytest.mark.parametrize("n", [50, 300, 5000])
def test_counters_are_ignored(n):
    rng = np.random.default_rng(n)
    arrivals = 1.7e9 + rng.exponential(60, n).cumsum()
    counters = {
        "down": -np.arange(n),
        "clock": 0.1 * np.arange(n) + rng.normal(0, 0.005, n),
        "shuffled": 1000 + rng.permutation(n),
        "split": rng.permutation(n * 5 // 4)[:n],
        "two ranges": rng.permutation(n) + 10**6 * (np.arange(n) % 10 == 0),
        "with holes": rng.integers(1, 4, n).cumsum(),
        "seconds": arrivals,
        "milliseconds, by day": arrivals // 864 * 864_000,
        "compact dates": 20240100 + rng.integers(1, 9, n),
    }
    assert [name for name, values in counters.items() if kind_of(values) != "counter"] == []


@pytest.mark.parametrize("n", [13, 30, 300, 5000])
def test_a_measurement_counts_although_the_table_is_sorted_by_it(n):
    rng = np.random.default_rng(n)
    for scale in 10.0 ** np.arange(-1, 10):
        for values in (rng.normal(5, 1, n), rng.random(n), rng.lognormal(size=n)):
            values = np.sort(values * scale)
            assert kind_of(values) == kind_of(values.round()) == "number"
    assert kind_of(np.arange(n + 24) % 12) == "number"


def test_one_warning_names_the_ignored_columns_and_they_have_no_say():
    with pytest.warns(UserWarning, match="ignored") as caught:
        fitted = fit(orders().assign(note=None))
    [message] = [str(each.message) for each in caught if "ignored" in str(each.message)]
    for part in ("['day'] as dates", "['order'] as identifiers", "['row'] as row", "['note']"):
        assert part in message
    later = orders().assign(row=10**6, order="new", day=pd.Timestamp("2031-01-01"), note="text")
    assert_array_equal(fitted.anomaly_score(later), fitted.anomaly_score(orders().assign(note=1)))
    with pytest.raises(ValueError, match="All are ignored"):
        fit(orders()[["row", "order", "day"]])


def test_a_frame_of_numbers_with_a_row_number_gives_and_takes_arrays():
    frame = pd.DataFrame(np.c_[np.arange(60), rows(60)])
    fitted = fit(frame)
    later = frame.to_numpy() + 1000 * np.eye(7)[0]
    assert_allclose(fitted.anomaly_score(later[:1]), fitted.anomaly_score(frame)[:1])
    for X in (later, pd.DataFrame(later)):
        assert_array_equal(fitted.reconstruct(X)[:, 0], later[:, 0])


# Names and containers


@pytest.mark.parametrize("names", [[2019, 2020, 2021], [("a", 1), ("a", 2), ("b", 1)]], ids=str)
@pytest.mark.parametrize("has_text", [False, True])
def test_names_that_are_not_strings(names, has_text):
    frame = pd.DataFrame(rows(100)[:, :3])
    if has_text:
        frame[2] = np.where(frame[2] > 0, "up", "down")
    frame.columns = pd.Index(names)
    fitted = fit(frame)
    with pytest.raises(ValueError, match="order"):
        fitted.predict(frame[names[::-1]])
    odd = frame[:1].copy()
    odd[names[1]] = 50.0
    assert fitted.inspect(odd).columns[0][0] == names[1]
    assert fitted.reconstruct(frame).shape == frame.shape


def test_what_is_not_the_frame_of_fit_is_refused(detector):
    frame = orders()
    assert list(detector.feature_names_in_) == list(frame) and detector.n_features_in_ == 7
    for X, message in [
        (frame.iloc[0], "Pass a DataFrame"),
        (frame.iloc[0, 1:], "Pass a DataFrame"),
        (frame.to_numpy(), "must be a data frame"),
        (frame[:0], "0 sample"),
        (frame.drop(columns="shop"), "now missing:\n- shop"),
        (frame.iloc[:, ::-1], "same order"),
    ]:
        with pytest.raises(ValueError, match=message):
            detector.predict(X)
    with pytest.raises(ValueError, match="datetime64"):
        fit(np.zeros((20, 2), "datetime64[D]"))
    with pytest.raises(ValueError, match="fit on a data frame"):
        fit(frame.to_numpy())
    with pytest.raises(ValueError, match=r"not numeric: \['order', 'day', 'shop'\]"):
        fit(np.random.default_rng(0).normal(size=(30, 7))).predict(frame)


# Back to a frame


@each_maker
def test_decoding_gives_the_commonest_spelling_and_keeps_ignored_columns(make):
    columns = {"id": list("abcd"), "shop": ["oslo", "Oslo", "Oslo", "LIMA"], "x": [1, 5, 2, 2]}
    frame = make(columns)
    matrix = np.array([[NAN, 0, 1.5], [NAN, 1, 2], [NAN, -1, 3], [NAN, NAN, 4]])
    decoded = learn(frame).decode(matrix, frame)
    assert type(decoded) is type(frame)
    expected = {"id": list("abcd"), "shop": ["LIMA", "Oslo", None, None], "x": [1.5, 2, 3, 4]}
    assert pa.table(decoded).to_pydict() == expected


def test_a_reconstruction_keeps_the_index(detector):
    frame = orders().set_axis(np.arange(120)[::-1] // 2)
    result = detector.reconstruct(frame)
    pd.testing.assert_frame_equal(result.iloc[:, :3], frame.iloc[:, :3])
    assert set(result["shop"].dropna()) <= {"Oslo", "Lima", "Ålesund"}


@pytest.mark.parametrize("names", [["shop", "status"], ["order", "shop", "status", "price"]])
def test_synthetic_anomalies_only_swap_levels(names):
    frame = orders().assign(status=pd.Categorical([200, 404, 500] * 40))[names]
    odd = make_anomalies(frame)
    assert_array_equal(odd.isna(), frame.isna())
    assert odd["status"].dtype == frame["status"].dtype
    assert set(odd["shop"].dropna()) == set(frame["shop"].dropna())
    assert len(odd.compare(frame)) == len(frame)


@each_reader
def test_a_search_needs_no_labels(read):
    search = GridSearchCV(SparseCAEDetector(**QUICK), {"sparsity": [0.1]}, cv=2)
    assert search.fit(through_csv(orders(200), read)).best_score_ > 0.5


def test_onnx_takes_the_used_columns_by_name(tmp_path):
    names = {"paid": "label", "price": "batch"}  # which the graph has a use for
    fitted = fit(orders().rename(columns=names))
    new = orders(8, seed=50).rename(columns=names)
    new["shop"] = ["Oslo", "oslo ", " ÅLESUND", "LIMA", "Pune", "", None, "Lima"]
    to_onnx(fitted, tmp_path / "orders.onnx")
    onnx.checker.check_model(tmp_path / "orders.onnx", full_check=True)
    session = onnxruntime.InferenceSession(tmp_path / "orders.onnx")
    inputs = {
        "shop": new["shop"].to_numpy(object),
        "label_": new["label"].to_numpy(str),
        "batch": new["batch"].to_numpy(np.float32),
        "quantity": new["quantity"].to_numpy(np.float32),
    }
    assert [each.name for each in session.get_inputs()] == list(inputs)
    assert json.loads(session.get_modelmeta().custom_metadata_map["columns"]) == list(new)
    scores, labels, maps = session.run(None, inputs)
    assert_allclose(scores, fitted.anomaly_score(new), rtol=1e-3)
    assert_array_equal(labels, fitted.predict(new))
    assert_allclose(maps, fitted.anomaly_map(new), rtol=1e-2, atol=1e-5)


# Inputs that could be mistaken


def test_a_few_labels_of_plus_one_draw_a_warning(recwarn):
    y = np.where(np.arange(200) < 20, 1, -1)
    SparseCAEDetector(normal_label=1, **QUICK).fit(rows(200), y)
    fit(rows(200), -y)
    assert not [each for each in recwarn if "normal_label" in str(each.message)]
    with pytest.warns(UserWarning, match="20 of 200 .* normal_label"):
        fit(rows(200), y)


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("gain", [0, 0.05])
def test_stripes_are_not_sensors(shift, gain):
    rng = np.random.default_rng(0)
    places = np.arange(24) + rng.integers(shift + 1, size=(60, 1, 1))
    levels = (places // 3 % 2 * 40_000 + 300) * rng.normal(1, gain, (60, 1, 1))
    images = (levels + rng.normal(0, 5, (60, 24, 24))).astype(np.uint16)
    refuse_sensor_windows(images)
    refuse_sensor_windows(images.transpose(0, 2, 1))
