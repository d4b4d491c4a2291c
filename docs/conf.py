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

# `build_policy` makes classes with no docstring, so a table describes the algorithms by their presets' summaries.
_ALGORITHMS = [
    f"| `{kind}` | `{policy}`, `{settings.__name__}` | {summary(presets()[kind])} |"
    for kind, (policy, settings) in BUILT_IN.items()
]
_IN_THE_TABLE = {name for policy, settings in BUILT_IN.values() for name in (policy, settings.__name__)}
myst_enable_extensions = ["substitution"]
myst_substitutions = {"algorithms": "\n".join(["| `policy.type` | Classes | Its preset |", "|-|-|-|", *_ALGORITHMS])}


def setup(app):
    app.connect("autodoc-skip-member", lambda app, what, name, *rest: name in _IN_THE_TABLE or None)
