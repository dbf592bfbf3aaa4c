"""Sphinx's settings, for `make docs`."""

project = html_title = "meshcore"
extensions = ["myst_parser"]
html_theme = "furo"
html_show_copyright = False
highlight_language = "text"
myst_heading_anchors = 3
