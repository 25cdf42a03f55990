"""The names that only `tensorflow.keras.metrics` still has."""

from ggnet.metrics import mean_losses

__all__ = [
    "KLD", "MAE", "MAPE", "MSE", "MSLE", "kld", "kullback_leibler_divergence", "logcosh", "mae", "mape", "mse", "msle",
]  # fmt: skip

KLD = kld = kullback_leibler_divergence = mean_losses.kl_divergence
MAE = mae = mean_losses.mean_absolute_error
MAPE = mape = mean_losses.mean_absolute_percentage_error
MSE = mse = mean_losses.mean_squared_error
MSLE = msle = mean_losses.mean_squared_logarithmic_error
logcosh = mean_losses.log_cosh
