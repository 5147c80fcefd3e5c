title: Visual counterfactual explanations
author: the cfxlib authors
copyright: "2027"
only_build_toc_files: true

# `cfx book` runs each chapter once, with papermill, and hands Jupyter Book the executed notebooks.
execute:
  execute_notebooks: "off"

bibtex_bibfiles: [book/references.bib]
parse:
  myst_enable_extensions: [colon_fence, deflist, dollarmath]

sphinx:
  config:
    # In place of Jupyter Book's own list, whose sphinx_thebe breaks on every page.
    extensions:
      - jupyter_book
      - myst_nb
      - sphinx.ext.autodoc
      - sphinx_book_theme
      - sphinx_comments
      - sphinx_copybutton
      - sphinx_external_toc
      - sphinx_multitoc_numbering
      - sphinx_togglebutton
      - sphinxarg.ext
      - sphinxcontrib.bibtex
    html_static_path: [book/_static]
    html_css_files: [course.css]
    html_js_files: [course.js]
    mathjax_path: tex-svg-full.js # a local copy, so that the maths needs no network
    bibtex_reference_style: author_year
    myst_heading_anchors: 3
    nb_merge_streams: true
    nb_output_stderr: remove
    autodoc_typehints: none
    autodoc_member_order: bysource
    default_role: code
    html_theme_options:
      home_page_in_toc: true
      use_download_button: true
      use_fullscreen_button: false
      launch_buttons: {}
