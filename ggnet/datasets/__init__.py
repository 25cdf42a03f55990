"""A small table to try things on, and Keras's data sets, which are downloaded on first use."""

from pathlib import Path
from typing import TYPE_CHECKING

from ggnet.base import later

if TYPE_CHECKING:
    import pandas as pd

    from ggnet.datasets import (
        boston_housing,
        california_housing,
        cifar10,
        cifar100,
        fashion_mnist,
        imdb,
        mnist,
        reuters,
    )

__all__ = [
    "boston_housing", "california_housing", "cifar10", "cifar100", "fashion_mnist", "imdb", "mnist", "penguins",
    "reuters",
]  # fmt: skip


def penguins() -> "pd.DataFrame":
    """The Palmer penguins: 344 birds of three species, with some missing values.

    Collected by Kristen Gorman and the Palmer Station LTER, and published under CC0 by Allison Horst,
    Alison Hill and Kristen Gorman (2020), doi:10.5281/zenodo.3960218.

    It comes with ggnet, so nothing is downloaded.

    Returns:
        A DataFrame of `species`, `island`, `bill_length_mm`, `bill_depth_mm`, `flipper_length_mm`, `body_mass_g`, `sex`
        and `year`.
    """
    import pandas as pd

    return pd.read_csv(Path(__file__).with_name("penguins.csv"))


later.serve(globals())
