"""The names that only `tensorflow.keras.losses` still has."""

from types import SimpleNamespace

from ggnet.losses import divergences, usual

__all__ = [
    "KLD", "MAE", "MAPE", "MSE", "MSLE", "Reduction", "kld", "kullback_leibler_divergence", "logcosh", "mape", "msle",
]  # fmt: skip

KLD = kld = kullback_leibler_divergence = divergences.kl_divergence
MAE, MSE = usual.mean_absolute_error, usual.mean_squared_error
MAPE = mape = divergences.mean_absolute_percentage_error
MSLE = msle = divergences.mean_squared_logarithmic_error
logcosh = divergences.log_cosh

#: The values of a loss's `reduction`.
Reduction = SimpleNamespace(
    AUTO="sum_over_batch_size", NONE="none", SUM="sum", SUM_OVER_BATCH_SIZE="sum_over_batch_size"
)
