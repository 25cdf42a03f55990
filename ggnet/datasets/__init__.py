"""Small tables to try things on."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["penguins"]


def penguins() -> "pd.DataFrame":
    """The Palmer penguins: 344 birds of three species, with some missing values.

    Collected by Kristen Gorman and the Palmer Station LTER, and published under CC0 by Allison Horst,
    Alison Hill and Kristen Gorman (2020), doi:10.5281/zenodo.3960218.
    """
    import pandas as pd

    return pd.read_csv(Path(__file__).with_name("penguins.csv"))
