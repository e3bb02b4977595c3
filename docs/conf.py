"""Sphinx settings. ``make docs`` builds the manual."""

import skboost

project = "skboost"
version = release = skboost.__version__

extensions = [
    "myst_parser",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx_gallery.gen_gallery",
]
html_theme = "furo"
html_title = f"skboost {version}"
html_show_copyright = False

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

autodoc_typehints = "none"  # numpydoc's sections give the types
autodoc_default_options = {
    "members": True,
    "inherited-members": "BaseEstimator,_MetadataRequester",
    "exclude-members": ",".join(
        f"set_{method}_request" for method in ("fit", "partial_fit", "predict", "score")
    ),
}
templates_path = exclude_patterns = ["_templates"]
numpydoc_show_class_members = False

sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "auto_examples",
    "subsection_order": ["../examples/usage", "../examples/theory"],
    "within_subsection_order": "FileNameSortKey",
    # The others need a download.
    "filename_pattern": r"[/\\](plot_|quickstart)",
    "abort_on_example_error": True,
    "write_computation_times": False,
}


def hide_private_constructor(app, what, name, obj, options, signature, annotation):
    """Show no arguments for FeatureSubspace, which its class methods make."""
    return ("", None) if obj is skboost.FeatureSubspace else None


def unlink_inherited_labels(app, env, node, text):
    """Leave as text the labels of scikit-learn's manual that ``score`` inherits."""
    return text if node["reftarget"] in ("accuracy_score", "r2_score") else None


def setup(app):
    app.connect("missing-reference", unlink_inherited_labels)
    app.connect("autodoc-process-signature", hide_private_constructor, priority=400)
