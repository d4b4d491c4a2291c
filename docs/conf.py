"""Sphinx's settings for the manual. `make docs` builds it in build/docs."""

from importlib import metadata

from policies.algorithms import BUILT_IN
from treadle.config.presets import presets, summary

project = "Treadle"
release = metadata.version("treadle")
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_heading_anchors = 4
smartquotes = False  # which would turn the dashes of --resume into one
default_role = "literal"  # docstrings mark code as Markdown does
highlight_language = "text"

autodoc_default_options = {"members": True, "undoc-members": True, "exclude-members": "model_config, model_post_init"}
autodoc_member_order = "groupwise"
autodoc_inherit_docstrings = False
python_use_unqualified_type_names = True
maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"
suppress_warnings = ["ref.python"]  # the builtin `type` in a signature is taken for the settings of that name

html_theme = "furo"
html_title = f"Treadle {release}"
html_show_copyright = False


def describe_algorithms(app, what, name, thing, options, lines):
    """`build_policy` makes classes with no docstring, so each takes the summary of its preset."""
    for kind, (policy, settings) in BUILT_IN.items():
        if name == f"policies.{policy}":
            described = summary(presets()[kind])
            lines[:0] = [f"{described}. It is `policy.type={kind}`, with :class:`{settings.__name__}`.", ""]
        elif thing is settings:
            lines[:0] = [f"The `policy` group of a config with `policy.type={kind}`.", ""]


def setup(app):
    app.connect("autodoc-process-docstring", describe_algorithms)
