"""A function that passes its options on shows them in its own help."""

import inspect

import ggnet as gg
from ggnet.base.docstrings import arguments_in, borrowing


def test_cv_and_update_list_every_option_of_dnn():
    options = inspect.signature(gg.dnn).parameters.keys() - {"unknown"}
    for function in (gg.cv, gg.Fit.update):
        shown = arguments_in(inspect.getdoc(function))
        assert options <= shown.keys()
        assert shown["hidden"] == arguments_in(inspect.getdoc(gg.dnn))["hidden"]


def test_only_the_arguments_that_it_takes_and_does_not_describe_are_borrowed():
    def source(a, b, c, d):
        """Adds.

        Args:
            a: First.
            b: Second.
            c: Third.
            d: Fourth.
        """

    @borrowing(source, ["d"])
    def target(b, a, **options):
        """Subtracts.

        Args:
            a: Its own.
        """

    assert target.__doc__ == "Subtracts.\n\nArgs:\n    b: Second.\n    a: Its own.\n    d: Fourth."
