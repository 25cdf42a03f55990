"""Sphinx's settings. build_site.py runs it."""

import ggnet

project = "ggnet"
release = ggnet.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "api_links"]

myst_heading_anchors = 3
nb_execution_in_temp = True
nb_execution_raise_on_error = True
nb_execution_timeout = 900
nb_merge_streams = True

smartquotes = False  # what stands in quotes is mostly a string to type
default_role = "code"
highlight_language = "text"
autodoc_typehints = "none"
napoleon_custom_sections = [("Shapes", "params_style")]
napoleon_numpy_docstring = False
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"ggnet {release}"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False
