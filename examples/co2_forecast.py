"""Forecast Mauna Loa's weekly CO2 half a year ahead with an LSTM. The data is Keeling and Whorf's, from statsmodels."""

import numpy as np
from statsmodels.datasets import co2

import ggnet as gg
from ggnet import layers as L

YEAR, HISTORY, AHEAD = 52, 104, 26

gg.utils.set_random_seed(0)
series = co2.load().data["co2"].interpolate().to_numpy()
windows = np.lib.stride_tricks.sliding_window_view(series, HISTORY + AHEAD)
# Relative to the latest week, so that the rising trend never takes the data out of the range seen in training.
windows = windows - windows[:, HISTORY - 1, None]
x, y = windows[:, :HISTORY, None], windows[:, -1]
# The gap keeps every week that is forecast in training out of the test's forecasts.
split = int(0.8 * len(x))
train, test = slice(split - AHEAD), slice(split, None)

model = gg.Sequential([gg.Input((HISTORY, 1)), L.Rescaling(1 / 3), L.LSTM(32), L.Dense(1), L.Rescaling(3)])
model.compile(gg.optimizers.Adam(gg.optimizers.schedules.CosineDecay(0.01, 60 * 54), clipnorm=1), "mse")
model.fit(x[train], y[train], epochs=60, verbose=0)

last_years_change = x[test, HISTORY - 1 - YEAR + AHEAD, 0] - x[test, HISTORY - 1 - YEAR, 0]
print("Mean absolute error on the last fifth, in ppm")
print(f"LSTM: {np.abs(model.predict(x[test])[:, 0] - y[test]).mean():.3f}")
print(f"Baseline, the same change as a year ago: {np.abs(last_years_change - y[test]).mean():.3f}")
print(f"Baseline, no change: {np.abs(y[test]).mean():.3f}")
